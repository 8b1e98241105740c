//! Removes a socket of the user's when this process ends, however it ends.
//!
//! The sandbox could allow that only by allowing every name in that directory to be removed.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use turnstile_sys::socket::remove_if_same;
use turnstile_sys::{ActionError, Context};

use crate::helper::Helper;

const ACTION: &str = "see to the removal of --vsock";

/// Dropping this waits until the socket is gone.
pub struct SocketCleaner(Helper);

impl SocketCleaner {
    /// The process must have no other thread.
    pub fn start(socket: &Path) -> Result<Self, ActionError> {
        // A socket that stays is replaced by the next VM that uses its path.
        Helper::start(|parent| drop(clean(socket, parent))).map(Self).context(ACTION)
    }

    /// Says that the socket which is there now is this process's.
    pub fn adopt_socket(&self) -> Result<(), ActionError> {
        let mut helper = self.0.socket();
        helper.write_all(&[0]).context(ACTION)?;
        helper.read_exact(&mut [0]).context(ACTION)
    }
}

fn clean(socket: &Path, mut parent: UnixStream) -> io::Result<()> {
    parent.read_exact(&mut [0])?;
    // While the file is open, its inode number cannot pass to another socket.
    let file = rustix::fs::open(socket, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
    // However these calls end, the parent has no more use for the socket.
    let _ = parent.write_all(&[0]).and_then(|()| parent.read(&mut [0]));
    remove_if_same(socket, file)
}
