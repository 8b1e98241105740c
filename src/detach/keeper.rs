//! The parent of a detached VM's process, which writes its log and records its exit status.
//!
//! It is a process, not a thread, so that the log also gets the last words of a VM that crashes.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, pidfd_send_signal, waitpid};
use turnstile_emulator::Blocking;
use turnstile_sys::{frame, is_readable, wait_readable};

use super::log_file::{CHUNK_BYTES, LogWriter, Stream};
use crate::failure;

/// The longest message by which a VM gives its ID.
pub const MAX_ID_MESSAGE_BYTES: usize = 128;

pub struct Keeper {
    pub vm: Pid,
    pub log: LogWriter,
    /// The VM's streams that are still open.
    pub outputs: Vec<(Stream, PipeReader)>,
}

/// What the keeper holds only until the VM is up.
pub struct Start {
    /// The VM sends its ID here once it is up, and waits for the hang-up.
    pub vm: UnixStream,
    /// The VM's process, which is the only one that the keeper's sandbox lets it signal.
    pub pidfd: OwnedFd,
    /// The process that the user waits for.
    pub launcher: UnixStream,
    pub callers_stderr: OwnedFd,
}

impl Keeper {
    /// Returns the exit status of the VM's process.
    pub fn run(mut self, start: Start) -> io::Result<u8> {
        let callers_stderr = self.attend_start(start)?;
        while !self.outputs.is_empty() {
            let mut polled: Vec<_> =
                self.outputs.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN)).collect();
            retry_on_intr(|| poll(&mut polled, None))?;
            self.copy_some(callers_stderr.as_ref());
        }
        let status = exit_status(self.vm)?;
        self.log.finish(status)?;
        Ok(status)
    }

    /// Shows the caller the VM's errors until it is up. Returns the caller's stderr if it never is.
    fn attend_start(&mut self, start: Start) -> io::Result<Option<OwnedFd>> {
        let Start { vm, pidfd, launcher, callers_stderr } = start;
        while let [(_, stdout), (_, stderr)] = &self.outputs[..] {
            let fds = [vm.as_fd(), launcher.as_fd(), stdout.as_fd(), stderr.as_fd()];
            let [has_news, is_abandoned, ..] = wait_readable(fds, None)?;
            if is_abandoned {
                // Nobody would learn the ID of a VM whose start the user has interrupted.
                pidfd_send_signal(&pidfd, Signal::TERM)?;
                return Ok(None);
            }
            self.copy_some(Some(&callers_stderr));
            if has_news {
                let Ok(id) = frame::receive::<String>(&vm, MAX_ID_MESSAGE_BYTES) else { break };
                while self.has_errors_to_copy() {
                    self.copy_some(Some(&callers_stderr));
                }
                // The caller's pipes must be free by the time that the launcher exits.
                drop(callers_stderr);
                if frame::send(&launcher, &id).is_err() {
                    pidfd_send_signal(&pidfd, Signal::TERM)?;
                }
                return Ok(None);
            }
        }
        Ok(Some(callers_stderr))
    }

    fn has_errors_to_copy(&self) -> bool {
        self.outputs.iter().any(|(stream, pipe)| *stream == Stream::Stderr && is_readable(pipe))
    }

    /// Copies a chunk of each stream that has one, and drops the streams that have ended.
    fn copy_some(&mut self, callers_stderr: Option<&OwnedFd>) {
        let mut chunk = [0; CHUNK_BYTES];
        self.outputs.retain_mut(|(stream, pipe)| {
            if !is_readable(&*pipe) {
                return true;
            }
            let Ok(len @ 1..) = pipe.read(&mut chunk) else { return false };
            // A full disk costs this output, and must not hold the guest up.
            let _ = self.log.append(*stream, &chunk[..len]);
            if let (Stream::Stderr, Some(sink)) = (stream, callers_stderr) {
                // A closed stderr leaves nobody to tell.
                let _ = Blocking(sink).write_all(&chunk[..len]);
            }
            true
        });
    }
}

/// Waits for a child, and returns its status as a shell would.
pub fn exit_status(child: Pid) -> io::Result<u8> {
    let ended = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
    let code = ended.and_then(|(_, status)| {
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
    });
    Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(failure::HOST_FAILED))
}
