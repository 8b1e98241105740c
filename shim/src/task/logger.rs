//! A program that takes a process's output, as a `binary://` address names it. nerdctl keeps its
//! logs that way.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::Signal;
use turnstile_sys::ChildGuard;

use super::stdio::{Sink, decode};

pub const SCHEME: &str = "binary://";

/// The program gets stdout, stderr and a pipe that it closes when it is ready, from this number on.
const FIRST_DESCRIPTOR: i32 = 3;

/// How long the program has after the end of the output, and again after SIGTERM.
const EXIT_TIMEOUT: Duration = Duration::from_secs(12);

/// Dropping this waits for the program to end, so its sinks must go first.
pub struct Logger(ChildGuard);

impl Logger {
    /// Returns with the sinks for stdout and stderr, once the program is ready.
    pub fn start(address: &str, namespace: &str, container: &str) -> Result<(Self, [Sink; 2])> {
        let mut command = command_for(address);
        command.env_clear().env("CONTAINER_ID", container).env("CONTAINER_NAMESPACE", namespace);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let (from_stdout, stdout) = io::pipe()?;
        let (from_stderr, stderr) = io::pipe()?;
        let (mut ready, to_ready) = io::pipe()?;
        // Above their targets, no descriptor is overwritten before it is copied.
        let mut theirs = Vec::new();
        for end in [OwnedFd::from(from_stdout), from_stderr.into(), to_ready.into()] {
            theirs.push(fcntl_dupfd_cloexec(end, FIRST_DESCRIPTOR + 3)?);
        }
        let arrange = move || {
            for (target, source) in (FIRST_DESCRIPTOR..).zip(&theirs) {
                // SAFETY: the child is about to run another program, and has no use for `target`.
                if unsafe { libc::dup2(source.as_raw_fd(), target) } < 0 {
                    return Err(io::Error::last_os_error());
                }
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(arrange) };
        let child =
            command.spawn().with_context(|| format!("cannot start the logger {address}"))?;
        let child = ChildGuard::from(child);
        drop(command);
        // A byte says that it is ready, and so does the end.
        let _count = ready.read(&mut [0])?;
        Ok((Self(child), [stdout, stderr].map(|it| Sink::File(File::from(OwnedFd::from(it))))))
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        // After a failure or the second timeout, the guard kills the program.
        if let Ok(None) = self.0.wait_timeout(EXIT_TIMEOUT) {
            let _ = self.0.signal(Signal::TERM).and_then(|_| self.0.wait_timeout(EXIT_TIMEOUT));
        }
    }
}

/// Each key of the address's query is an argument, and so is its value.
fn command_for(address: &str) -> Command {
    let address = address.trim_start_matches(SCHEME);
    let (path, query) = address.split_once('?').unwrap_or((address, ""));
    let mut command = Command::new(decode(path));
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        command.args([key, value].map(|word| decode(&word.replace('+', " "))));
    }
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_gets_its_arguments_both_streams_and_time_to_finish() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let script =
            "exec+5>%26-;+{+echo+$CONTAINER_NAMESPACE/$CONTAINER_ID;+cat+<%263;+cat+<%264;+}";
        let address = format!("binary:///bin/sh?-c={script}+>{}", log.display());
        let (logger, mut sinks) = Logger::start(&address, "space", "box").unwrap();
        sinks[0].write(b"out\n", |_| true).unwrap();
        sinks[1].write(b"err\n", |_| true).unwrap();
        drop((sinks, logger));
        assert_eq!(std::fs::read_to_string(log).unwrap(), "space/box\nout\nerr\n");
    }
}
