//! Child processes that do for the sandboxed command what it may no longer do with file names.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::signals;

/// A copy of this process with one job. Dropping this closes its socket, and waits until it is done.
///
/// No signal but SIGKILL ends it, so it outlives a shutdown that signals every process.
pub struct Helper {
    socket: UnixStream,
    process: Option<Pid>,
}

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
            process => Ok(Self { socket: ours, process: Pid::from_raw(process) }),
        }
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Waits for a helper that has closed its socket. Returns its status, unless it was killed.
    pub fn exit_status(&self) -> Option<i32> {
        waitpid(self.process, WaitOptions::empty()).ok()??.1.exit_status()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // These calls fail only if the helper has gone already.
        let _ = self.socket.shutdown(Shutdown::Write);
        while rustix::io::read(&self.socket, &mut [0; 512]).is_ok_and(|len| len > 0) {}
    }
}
