//! A child process that a trial talks to. Its output is read on the caller's thread, so the moment
//! at which a wait returns can be timed.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use turnstile_sys::{ChildGuard, is_readable, wait_readable};
use vmm_sys_util::signal::create_sigset;

/// The number of output lines that an error quotes.
const LAST_LINES: usize = 8;
/// The limit on buffered output, which is more than a profile has.
const MAX_UNREAD_BYTES: usize = 256 << 20;

/// The user wants the run to end.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// What ends a wait early.
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    /// How long each wait may take.
    pub timeout: Duration,
    /// Once this is readable, a wait fails with [`Interrupted`].
    pub stop: Option<BorrowedFd<'a>>,
}

/// The two ends of a process's standard input.
pub struct Input {
    pub stdin: OwnedFd,
    pub writer: OwnedFd,
}

impl Input {
    pub fn pipe() -> Result<Self> {
        let (stdin, writer) = io::pipe()?;
        Ok(Self { stdin: stdin.into(), writer: writer.into() })
    }

    /// Cloud Hypervisor reads no other kind of input.
    pub fn terminal() -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let writer = openpt(flags)?;
        unlockpt(&writer)?;
        Ok(Self { stdin: ioctl_tiocgptpeer(&writer, flags)?, writer })
    }
}

/// Dropping this kills the process, and its group if it leads one.
pub struct Process<'a> {
    child: ChildGuard,
    leads_group: bool,
    input: File,
    output: PipeReader,
    unread: Vec<u8>,
    last_lines: VecDeque<String>,
    limits: Limits<'a>,
}

impl<'a> Process<'a> {
    /// The process leads a group, ends with the calling thread, and has one stream for all output.
    pub fn start(mut command: Command, input: Input, limits: Limits<'a>) -> Result<Self> {
        let no_signals = create_sigset(&[])?;
        let prepare = move || {
            // SAFETY: the call only reads the set. A study blocks the signals that it takes.
            unsafe {
                libc::sigprocmask(libc::SIG_SETMASK, &raw const no_signals, std::ptr::null_mut())
            };
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(prepare) };
        Self::spawn(command, input, limits, true)
    }

    /// Has no step before `exec`, so that no `fork` adds to a start of a few milliseconds. The
    /// process stays in this one's group, and the caller says where its stderr goes.
    pub fn start_without_fork(command: Command, limits: Limits<'a>) -> Result<Self> {
        Self::spawn(command, Input::pipe()?, limits, false)
    }

    fn spawn(
        mut command: Command,
        input: Input,
        limits: Limits<'a>,
        leads_group: bool,
    ) -> Result<Self> {
        log::debug!("starting {command:?}");
        let (output, sink) = io::pipe()?;
        if leads_group {
            command.process_group(0).stderr(sink.try_clone()?);
        }
        let child = command.stdin(input.stdin).stdout(sink).spawn();
        let child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self {
            child: child.into(),
            leads_group,
            input: input.writer.into(),
            output,
            unread: Vec::new(),
            last_lines: VecDeque::new(),
            limits,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, line: &str) {
        // If the process has gone, the next wait says why.
        let _ = self.input.write_all(format!("{line}\n").as_bytes());
    }

    /// Ends the process's input.
    pub fn close_input(&mut self) -> Result<()> {
        self.input = File::options().write(true).open("/dev/null")?;
        Ok(())
    }

    /// Returns once there is output that no wait has taken.
    pub fn wait_for_output(&mut self) -> Result<()> {
        if self.unread.is_empty() && !self.read_more(Instant::now() + self.limits.timeout)? {
            bail!(self.explain("the process ended early"));
        }
        Ok(())
    }

    /// Returns what comes before `text`.
    pub fn wait_for(&mut self, text: &str) -> Result<String> {
        self.wait_for_unless(text, None)
    }

    /// Fails if `end` comes without `text`: a console stays open when its command has failed.
    pub fn wait_for_unless(&mut self, text: &str, end: Option<&str>) -> Result<String> {
        let deadline = Instant::now() + self.limits.timeout;
        let mut searched = 0;
        loop {
            let find = |text: &str| memchr::memmem::find(&self.unread[searched..], text.as_bytes());
            if let Some(at) = find(text) {
                let before = self.take(searched + at);
                self.unread.drain(..text.len());
                return Ok(before);
            }
            let has_ended = end.and_then(find).is_some();
            searched = self.unread.len().saturating_sub(text.len() + end.map_or(0, str::len));
            if has_ended || !self.read_more(deadline)? {
                bail!(self.explain("the process ended early"));
            }
        }
    }

    /// Waits until `other` is readable. Fails if the output has `end` first, or ends.
    pub fn wait_for_descriptor(&mut self, other: BorrowedFd<'_>, end: &str) -> Result<()> {
        let deadline = Instant::now() + self.limits.timeout;
        loop {
            let left = Some(deadline.saturating_duration_since(Instant::now()));
            if let [true, _] = wait_readable([other, self.output.as_fd()], left)? {
                return Ok(());
            }
            let has_more = self.read_more(deadline)?;
            if !has_more || memchr::memmem::find(&self.unread, end.as_bytes()).is_some() {
                bail!(self.explain("the process ended early"));
            }
        }
    }

    /// Waits for the process to succeed, and returns the rest of its output.
    pub fn finish(mut self) -> Result<String> {
        let deadline = Instant::now() + self.limits.timeout;
        while self.read_more(deadline)? {}
        let rest = self.take(self.unread.len());
        let status =
            self.child.wait_timeout(self.limits.timeout)?.context("the process does not exit")?;
        ensure!(status.success(), self.explain(&status.to_string()));
        Ok(rest)
    }

    /// Returns `what`, followed by the last lines of the output.
    pub fn explain(&mut self, what: &str) -> String {
        if is_readable(self.output.as_fd()) {
            // What cannot be read is only missing from the explanation.
            let _ = self.read_once();
        }
        self.take(self.unread.len());
        let lines: String = self.last_lines.iter().map(|line| format!("\n  {line}")).collect();
        format!("{what}{lines}")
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
        let left = Some(deadline.saturating_duration_since(Instant::now()));
        let [has_output, must_stop] = match self.limits.stop {
            Some(stop) => wait_readable([self.output.as_fd(), stop], left)?,
            None => [wait_readable([self.output.as_fd()], left)?[0], false],
        };
        ensure!(!must_stop, Interrupted);
        if !has_output || self.unread.len() > MAX_UNREAD_BYTES {
            bail!(self.explain(&format!(
                "the process printed nothing expected within {:?}",
                self.limits.timeout
            )));
        }
        Ok(self.read_once()? > 0)
    }

    fn read_once(&mut self) -> io::Result<usize> {
        let mut chunk = [0; 16 << 10];
        let len = self.output.read(&mut chunk)?;
        self.unread.extend(&chunk[..len]);
        Ok(len)
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        if self.leads_group
            && let Err(error) = self.child.signal_group(Signal::KILL)
        {
            log::warn!("cannot kill process group {}: {error}", self.id());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start<'a>(script: &str, limits: Limits<'a>) -> Process<'a> {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]);
        Process::start(shell, Input::pipe().unwrap(), limits).unwrap()
    }

    #[test]
    fn a_wait_ends_with_the_text_the_process_or_the_user() {
        let (stop, mut user) = io::pipe().unwrap();
        let limits = Limits { timeout: Duration::from_mins(3), stop: Some(stop.as_fd()) };
        let script = "read word; printf '%s ma' $word; sleep 0.1; echo rk; echo why >&2";
        let mut process = start(script, limits);
        process.send("before");
        assert_eq!(process.wait_for("mark").unwrap(), "before ");
        let error = process.wait_for("more").unwrap_err();
        assert_eq!(error.to_string(), "the process ended early\n  before \n  why");
        user.write_all(&[0]).unwrap();
        assert!(start("sleep 1000", limits).finish().unwrap_err().is::<Interrupted>());
    }

    #[test]
    fn a_wait_for_a_descriptor_keeps_the_output_and_notices_the_end() {
        let (other, mut writer) = io::pipe().unwrap();
        let limits = Limits { timeout: Duration::from_mins(3), stop: None };
        let mut failing = start("echo why; echo panic; sleep 1000", limits);
        let error = failing.wait_for_descriptor(other.as_fd(), "panic").unwrap_err();
        assert_eq!(error.to_string(), "the process ended early\n  why\n  panic");

        let mut working = start("echo result; sleep 1000", limits);
        writer.write_all(&[0]).unwrap();
        working.wait_for_descriptor(other.as_fd(), "panic").unwrap();
        assert_eq!(working.wait_for("\n").unwrap(), "result");
    }

    #[test]
    fn a_silent_process_runs_into_the_timeout() {
        let limits = Limits { timeout: Duration::from_millis(10), stop: None };
        let error = start("sleep 1000", limits).wait_for("mark").unwrap_err();
        assert_eq!(error.to_string(), "the process printed nothing expected within 10ms");
    }
}
