//! A process that the study talks to, line by line.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, set_parent_process_death_signal,
};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use vmm_sys_util::signal::create_sigset;

/// Of what it has printed, so many lines explain a failure.
const LAST_LINES: usize = 8;
/// More than a profile takes.
const MOST_BYTES: usize = 256 << 20;

/// The user wants the study to end.
#[derive(Debug)]
pub struct Interrupted;

/// Dropping it kills the process and its group.
pub struct Session<'a> {
    child: Child,
    input: File,
    output: PipeReader,
    unread: Vec<u8>,
    last_lines: VecDeque<String>,
    patience: Duration,
    stop: BorrowedFd<'a>,
}

impl<'a> Session<'a> {
    /// Each wait may take `patience`, and ends with [`Interrupted`] once `stop` is readable.
    pub fn start(command: Command, patience: Duration, stop: BorrowedFd<'a>) -> Result<Self> {
        let (stdin, input) = io::pipe()?;
        Self::start_with(command, [stdin.into(), input.into()], patience, stop)
    }

    /// With a terminal as its input, since Cloud Hypervisor reads no other.
    pub fn start_console(
        command: Command,
        patience: Duration,
        stop: BorrowedFd<'a>,
    ) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = openpt(flags)?;
        unlockpt(&keyboard)?;
        Self::start_with(command, [ioctl_tiocgptpeer(&keyboard, flags)?, keyboard], patience, stop)
    }

    fn start_with(
        mut command: Command,
        [stdin, input]: [OwnedFd; 2],
        patience: Duration,
        stop: BorrowedFd<'a>,
    ) -> Result<Self> {
        let (output, sink) = io::pipe()?;
        command.stdin(stdin).stdout(sink.try_clone()?).stderr(sink).process_group(0);
        let none = create_sigset(&[])?;
        let prepare = move || {
            // SAFETY: the call only reads the set. The signals that the study takes are blocked here.
            unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const none, std::ptr::null_mut()) };
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(prepare) };
        let child = command.spawn();
        let child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let (unread, last_lines) = Default::default();
        Ok(Self { child, input: input.into(), output, unread, last_lines, patience, stop })
    }

    /// If the process has gone, the next wait says why.
    pub fn send(&mut self, line: &str) {
        let _ = self.input.write_all(format!("{line}\n").as_bytes());
    }

    /// Returns what comes before `text`.
    pub fn wait_for(&mut self, text: &str) -> Result<String> {
        self.wait_for_unless(text, None)
    }

    /// Fails if `sign` comes without it: a console stays open when its command has failed.
    pub fn wait_for_unless(&mut self, text: &str, sign: Option<&str>) -> Result<String> {
        let (deadline, mut searched) = (Instant::now() + self.patience, 0);
        loop {
            let find = |text: &str| {
                let mut windows = self.unread[searched..].windows(text.len());
                windows.position(|it| it == text.as_bytes()).map(|at| searched + at)
            };
            if let Some(at) = find(text) {
                let before = self.take(at);
                self.unread.drain(..text.len());
                return Ok(before);
            }
            let has_failed = sign.and_then(find).is_some();
            searched = self.unread.len().saturating_sub(text.len() + sign.map_or(0, str::len));
            if has_failed || !self.read_more(deadline)? {
                bail!(self.explain("it ended early"));
            }
        }
    }

    /// Waits for it to succeed, and returns the rest of its output.
    pub fn finish(mut self) -> Result<String> {
        let deadline = Instant::now() + self.patience;
        while self.read_more(deadline)? {}
        let rest = self.take(self.unread.len());
        let process = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        let patience = Timespec::try_from(self.patience)?;
        retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience)))?;
        let status = self.child.try_wait()?.context("it does not exit")?;
        ensure!(status.success(), self.explain(&status.to_string()));
        Ok(rest)
    }

    /// `what`, and the last that it has printed.
    pub fn explain(&mut self, what: &str) -> String {
        self.take(self.unread.len());
        self.last_lines.iter().fold(what.into(), |text, line| format!("{text}\n  {line}"))
    }

    fn take(&mut self, len: usize) -> String {
        let text = String::from_utf8_lossy(self.unread.drain(..len).as_slice()).into_owned();
        let printable = |line: &str| line.chars().filter(|it| !it.is_control()).take(300).collect();
        let lines: Vec<_> =
            text.lines().filter(|it| !it.trim().is_empty()).rev().take(LAST_LINES).collect();
        self.last_lines.extend(lines.into_iter().rev().map(printable));
        self.last_lines.drain(..self.last_lines.len().saturating_sub(LAST_LINES));
        text
    }

    /// Returns false at the end of the output.
    fn read_more(&mut self, deadline: Instant) -> Result<bool> {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        let mut sources =
            [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&self.output, PollFlags::IN)];
        let ready = retry_on_intr(|| poll(&mut sources, Some(&left)))?;
        ensure!(sources[0].revents().is_empty(), Interrupted);
        if ready == 0 || self.unread.len() > MOST_BYTES {
            bail!(self.explain(&format!("it got no further in {:?}", self.patience)));
        }
        let mut chunk = [0; 16 << 10];
        let len = self.output.read(&mut chunk)?;
        self.unread.extend(&chunk[..len]);
        Ok(len > 0)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // Once it is reaped, its number may be another's.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_wait_ends_with_the_text_the_process_or_the_user() {
        let (stop, mut user) = io::pipe().unwrap();
        let start = |script| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]);
            Session::start(shell, Duration::from_mins(3), stop.as_fd()).unwrap()
        };
        let mut session =
            start("read word; printf '%s ma' $word; sleep 0.1; echo rk; echo why >&2");
        session.send("before");
        assert_eq!(session.wait_for("mark").unwrap(), "before ");
        assert_eq!(
            session.wait_for("more").unwrap_err().to_string(),
            "it ended early\n  before \n  why"
        );
        user.write_all(&[0]).unwrap();
        assert!(start("sleep 1000").finish().unwrap_err().is::<Interrupted>());
    }
}
