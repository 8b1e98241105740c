//! Child processes that do for the sandboxed command what it may no longer do with file names.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use crate::signals;

/// A copy of this process with one job. Dropping this closes its socket, and waits until it is done.
///
/// No signal but SIGKILL ends it, so it outlives a shutdown that signals every process.
pub struct Helper(UnixStream);

impl Helper {
    /// The process must have no other thread. `job` gets the other end of [`Self::socket`].
    pub fn start(job: impl FnOnce(UnixStream)) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: with one thread the copy may do anything. It ends without the exit handlers.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                signals::ignore_all_endings();
                signals::ignore_file_size_limit();
                drop(ours);
                // A session of its own keeps Ctrl-Z away. It fails only for a group's leader.
                let _ = rustix::process::setsid();
                job(theirs);
                // SAFETY: it takes no pointer.
                unsafe { libc::_exit(0) }
            }
            _ => Ok(Self(ours)),
        }
    }

    pub fn socket(&self) -> &UnixStream {
        &self.0
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // These calls fail only if the helper has gone already.
        let _ = self.0.shutdown(Shutdown::Write).and_then(|()| self.0.read(&mut [0]));
    }
}
