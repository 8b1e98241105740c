//! Attends to a process in the guest: its streams, its signals, its timeout and its end.

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use turnstile::{Error, Process};

use super::outcome::CommandOutcome;
use super::streams::Streams;
use super::watch::{AbortReason, Watch};
use crate::failure::Failure;

/// Why the command has no status of its own to give.
pub enum RunError {
    Aborted(AbortReason),
    Guest(Error),
    Host(Failure),
}

/// Returns once the process has ended and its output is delivered. `on_end` comes between the two.
pub fn attend(
    watch: &mut Watch,
    mut process: Process,
    input: OwnedFd,
    timeout: Option<Duration>,
    on_end: impl FnOnce(&CommandOutcome),
) -> Result<CommandOutcome, RunError> {
    let streams = Streams::start(input, &mut process)?;
    let process = Arc::new(process);
    watch.set_running(Arc::clone(&process), timeout);
    let waited = Arc::clone(&process);
    let status = watch.wait_for(move || waited.wait())?;
    let outcome = status.map(|status| CommandOutcome {
        status,
        usage: process.usage(),
        has_timed_out: watch.has_timed_out(),
        was_signalled_by_user: status.signal().is_some_and(|it| watch.has_forwarded(it)),
    });
    if let Ok(outcome) = &outcome {
        on_end(outcome);
    }
    watch.set_draining(outcome.as_ref().ok().and_then(|outcome| outcome.status.signal()));
    // The output is delivered even if the VM has died: what the command printed last may say why.
    let message = outcome.as_ref().map(CommandOutcome::message).ok();
    watch.wait_for(|| {
        if let Some(message) = message {
            log::debug!("{message}");
        }
        streams.finish()
    })??;
    Ok(outcome?)
}

impl From<AbortReason> for RunError {
    fn from(reason: AbortReason) -> Self {
        Self::Aborted(reason)
    }
}

impl From<Error> for RunError {
    fn from(error: Error) -> Self {
        Self::Guest(error)
    }
}

impl From<Failure> for RunError {
    fn from(failure: Failure) -> Self {
        Self::Host(failure)
    }
}
