//! The embedder's handle on a process in the guest.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use turnstile_init::protocol::{self, GUEST_LIMIT, Launch, Report, Request, WindowSize};
use turnstile_sys::{self as sys, Event, frame};

use super::{exchange_error, printable, send_now};
use crate::Error;
use crate::end::EndLatch;

/// Linux's signals go up to this.
const LAST_SIGNAL: u8 = 64;

/// A process that runs in a guest. If this is dropped, the process runs on with its streams closed.
///
/// The process waits while its output goes unread. What is still inside the guest when the VM ends is
/// lost, so read its streams before a shutdown. Its descriptor turns readable when it has ended, for use
/// with `poll` or an async runtime.
pub struct Process {
    /// The process's input, if the command [asked for one](crate::Command::stdin). Drop it to end the input.
    pub stdin: Option<UnixStream>,
    /// The process's output.
    pub stdout: Option<UnixStream>,
    /// The process's errors, unless they are merged with its output.
    pub stderr: Option<UnixStream>,
    session: UnixStream,
    status: Mutex<Option<ExitStatus>>,
    usage: OnceLock<Usage>,
    pub(super) ending: Arc<EndLatch>,
    /// Raised when [`Self::wait`] has learnt of the end.
    pub(super) on_end: Option<Arc<Event>>,
}

/// What a process did with the guest's memory, as the guest reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The largest resident set of the process, or of any descendant that was waited for.
    pub peak_memory_bytes: u64,
    /// How many processes the guest's kernel killed for want of memory while this one ran.
    pub oom_kills: u32,
    /// Whether this process was among them.
    pub was_oom_killed: bool,
}

impl Process {
    /// A process that has started in another process's VM. `session` is a copy of the descriptor of
    /// its `Process` there, which must not be waited for.
    #[doc(hidden)]
    pub fn from_session(session: UnixStream) -> io::Result<Self> {
        Ok(Self::new(session, Arc::new(EndLatch::new()?)))
    }

    fn new(session: UnixStream, ending: Arc<EndLatch>) -> Self {
        Self {
            stdin: None,
            stdout: None,
            stderr: None,
            session,
            status: Mutex::default(),
            usage: OnceLock::new(),
            ending,
            on_end: None,
        }
    }

    pub(super) fn await_start(
        session: UnixStream,
        launch: &Launch,
        ending: Arc<EndLatch>,
    ) -> Result<Self, Error> {
        let process = Self::new(session, ending);
        match process.next_report()? {
            Report::Started => Ok(process),
            Report::ExecFailed(number) => Err(Error::Exec {
                program: launch.program.clone(),
                cause: io::Error::from_raw_os_error(number),
            }),
            Report::Refused(reason) => Err(Error::Refused { reason: printable(&reason) }),
            Report::Exited(_) | Report::Killed(_) | Report::Used(_) => Err(unexpected_report()),
        }
    }

    /// Waits until the process has ended. Its output may not have been read to the end by then.
    pub fn wait(&self) -> Result<ExitStatus, Error> {
        let mut status = sys::lock(&self.status);
        if let Some(status) = *status {
            return Ok(status);
        }
        let mut report = self.next_report()?;
        if let Report::Used(protocol::Usage { peak_memory_bytes, oom_kills, was_oom_killed }) =
            report
        {
            self.usage.get_or_init(|| Usage { peak_memory_bytes, oom_kills, was_oom_killed });
            report = self.next_report()?;
        }
        let raw = match report {
            Report::Exited(code) => i32::from(code) << 8,
            Report::Killed(signal @ 1..=LAST_SIGNAL) => signal.into(),
            _ => return Err(unexpected_report()),
        };
        if let Some(event) = &self.on_end {
            event.raise();
        }
        Ok(*status.insert(ExitStatus::from_raw(raw)))
    }

    /// What the process used, once [`wait`](Self::wait) has returned its status.
    pub fn usage(&self) -> Option<Usage> {
        self.usage.get().copied()
    }

    /// Sends the process a signal, such as `libc::SIGTERM`. Once it has ended, that does nothing.
    pub fn signal(&self, signal: i32) -> Result<(), Error> {
        self.request(Request::Signal(signal))
    }

    /// Sends a signal to the process and to its group, as a terminal's keys do.
    pub fn signal_group(&self, signal: i32) -> Result<(), Error> {
        self.request(Request::SignalGroup(signal))
    }

    /// Sends SIGTERM to the process and to all that it has started, and SIGKILL to those that are left
    /// after `grace`. For a [main process](crate::Command::main_process) SIGTERM goes to every process
    /// in the guest, and it is the caller who kills.
    #[doc(hidden)]
    pub fn terminate(&self, grace: Duration) -> Result<(), Error> {
        self.request(Request::Terminate(grace))
    }

    /// Changes the size of the process's terminal, if it has one.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<(), Error> {
        self.request(Request::Resize(WindowSize { rows, columns }))
    }

    fn request(&self, request: Request) -> Result<(), Error> {
        match send_now(&self.session, &request) {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::agent("it takes no more requests"))
            }
            Err(_) => self.ending.check(),
        }
    }

    fn next_report(&self) -> Result<Report, Error> {
        frame::receive(&self.session, GUEST_LIMIT)
            .map_err(|cause| exchange_error(&self.ending, cause))
    }
}

fn unexpected_report() -> Error {
    Error::agent("it sent a report that cannot be true")
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.session.as_fd()
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Process").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::End;

    /// How a process ends whose agent sends these reports and bytes, and then hangs up.
    fn outcome(reports: &[Report], bytes: &[u8], end: Option<End>) -> Result<ExitStatus, String> {
        let (session, mut agent) = UnixStream::pair().unwrap();
        for report in reports {
            frame::send(&agent, report).unwrap();
        }
        agent.write_all(bytes).unwrap();
        drop(agent);
        let ending = Arc::new(EndLatch::new().unwrap());
        if let Some(end) = end {
            ending.declare(end);
        }
        let process = Process::await_start(session, &Launch::default(), ending);
        let wait_twice = |process: Process| process.wait().and_then(|_| process.wait());
        process.and_then(wait_twice).map_err(|error| error.to_string())
    }

    #[test]
    fn a_status_is_a_code_or_a_real_signal() {
        let status = |end| outcome(&[Report::Started, end], b"", None);
        assert_eq!(status(Report::Exited(255)).unwrap().code(), Some(255));
        assert_eq!(status(Report::Killed(9)).unwrap().signal(), Some(9));
        for false_report in [Report::Killed(0), Report::Killed(127), Report::Started] {
            assert!(status(false_report).unwrap_err().contains("cannot be true"));
        }
        assert!(outcome(&[Report::Exited(0)], b"", None).unwrap_err().contains("cannot be true"));
    }

    #[test]
    fn a_hostile_agent_gets_neither_memory_nor_the_terminal() {
        assert!(outcome(&[], &[0xff; 4], None).unwrap_err().contains("4294967295 bytes"));
        let refusal = Report::Refused("a\x1b[2J\u{9b}".into());
        assert_eq!(outcome(&[refusal], b"", None).unwrap_err(), "a\u{fffd}[2J\u{fffd}");
    }

    #[test]
    fn silence_is_put_down_to_the_end_of_the_vm_if_there_is_one() {
        let cut_short = |end| outcome(&[Report::Started], &[2, 0], end).unwrap_err();
        assert_eq!(cut_short(Some(End::Panic)), "the guest kernel panicked");
        assert_eq!(cut_short(None), "the guest's agent failed: it hung up");
    }
}
