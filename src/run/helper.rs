//! Child processes that do for the sandboxed command what it may no longer do with file names.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::signals;

/// A copy of this process with one job. Dropping this hangs up on it, and waits until it is done.
///
/// No signal but SIGKILL ends it, so it outlives a shutdown that signals every process.
pub struct Helper {
    socket: UnixStream,
    pid: Option<Pid>,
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
                drop(ours);
                // A session of its own keeps Ctrl-Z away. It fails only for a group's leader.
                let _ = rustix::process::setsid();
                job(theirs);
                // SAFETY: it takes no pointer.
                unsafe { libc::_exit(0) }
            }
            pid => Ok(Self { socket: ours, pid: Pid::from_raw(pid) }),
        }
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // Either fails only if the helper has gone already.
        let _ = self.socket.shutdown(Shutdown::Write);
        // An orphan would stay a zombie where PID 1 reaps nothing, as in many containers.
        let _ = retry_on_intr(|| waitpid(self.pid, WaitOptions::empty()));
    }
}
