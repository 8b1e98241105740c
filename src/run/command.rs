//! Runs COMMAND in the guest, and then shuts the guest down.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use turnstile::{End, Error, Vm};

use super::console::undelivered_message;
use super::outcome::{Cause, CommandOutcome, CommandRecord, KILLED};
use super::streams::{self, Streams};
use super::watch::{AbortReason, Watch};
use crate::args::{CommandArgs, RunArgs};
use crate::failure::{self, Failure};
use crate::output::say;
use crate::signals::Signals;
use crate::terminal::{Size, Sizes};

/// Why the command has no status of its own to give.
enum RunError {
    Aborted(AbortReason),
    Guest(Error),
    Host(Failure),
}

/// A run of the command, as far as it has come.
struct Run<'a> {
    vm: &'a Arc<Vm>,
    watch: Watch,
    record: &'a CommandRecord,
    has_started: bool,
}

/// Returns the exit status. What goes wrong is said here, so that the reports are still made.
pub fn run(
    vm: &Arc<Vm>,
    args: &RunArgs,
    input: OwnedFd,
    sizes: Option<Sizes>,
    signals: &Signals,
    record: &CommandRecord,
) -> Result<u8, Failure> {
    let size = sizes.as_ref().map(|sizes| sizes.recv().unwrap_or_default());
    let (run, outcome, shut_down) = signals.listen(|signals| {
        let watch = Watch::new(signals, sizes, args.stop_timeout)?;
        let mut run = Run { vm, watch, record, has_started: false };
        let outcome = run.execute(&args.command, size, input);
        if let Err(error) = &outcome {
            record_error(error, record);
        }
        let shut_down = run.shut_down(&outcome);
        Ok::<_, Failure>((run, outcome, shut_down))
    })?;

    // From here on a signal ends a process that is stuck, as on a full stderr.
    if run.watch.has_timed_out() {
        signals.exit_if_stuck(KILLED);
    }
    let end = vm.wait();
    let undelivered = vm.flush_vsock(Duration::ZERO);
    if let Ok(outcome) = &outcome {
        outcome.print_notices();
        if undelivered > 0 {
            say!("{}", undelivered_message(undelivered));
        }
    }
    let error = match (outcome, shut_down, end) {
        (Err(error), ..) => error,
        (Ok(outcome), _, End::PowerOff) if undelivered == 0 => {
            // PID 1 may have warnings, such as of a disk that could not be left clean.
            for line in vm.console_tail().lines() {
                if let Some(warning) = line.strip_prefix("turnstile-init: ") {
                    log::warn!("in the guest: {warning}");
                }
            }
            return Ok(outcome.exit_status());
        }
        // What the command wrote may not have reached the disks, or its readers.
        (Ok(_), Err(reason), _) => RunError::Aborted(reason),
        (Ok(_), Ok(()), End::PowerOff) => return Ok(failure::HOST_FAILED),
        (Ok(_), Ok(()), end) => RunError::Guest(Error::Ended(end)),
    };
    Ok(explain(error, run.has_started, vm))
}

impl Run<'_> {
    fn execute(
        &mut self,
        args: &CommandArgs,
        size: Option<Size>,
        input: OwnedFd,
    ) -> Result<CommandOutcome, RunError> {
        let mut command = args.command().merge_output(streams::are_merged());
        if let Some(Size { rows, columns }) = size {
            command = command.terminal(rows, columns);
        }
        let watch = &mut self.watch;
        watch.boot_within(boot_timeout());
        let vm = Arc::clone(self.vm);
        // Logging waits for a full stderr, so it is left to the threads that signals do not need.
        let mut process = watch.wait_for(move || {
            vm.spawn(&command).inspect(|_| log::debug!("the command has started"))
        })??;
        self.has_started = true;

        let streams = Streams::start(input, &mut process)?;
        let process = Arc::new(process);
        watch.set_running(Arc::clone(&process), args.timeout);
        let waited = Arc::clone(&process);
        let status = watch.wait_for(move || waited.wait())?;
        let outcome = status.map(|status| CommandOutcome {
            status,
            usage: process.usage(),
            has_timed_out: watch.has_timed_out(),
            was_signalled_by_user: status.signal().is_some_and(|it| watch.has_forwarded(it)),
        });
        if let Ok(outcome) = &outcome {
            self.record.set(outcome.to_stats(), outcome.message());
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

    fn shut_down(&mut self, outcome: &Result<CommandOutcome, RunError>) -> Result<(), AbortReason> {
        let was_aborted = matches!(outcome, Err(RunError::Aborted(_)));
        // Before the start, the order to run the command is on its way, and must not be carried out.
        if self.watch.must_stop_now() || was_aborted && !self.has_started {
            self.vm.stop();
        }
        self.watch.set_shutting_down();
        self.vm.press_power_button();
        let vm = Arc::clone(self.vm);
        let ended = self.watch.wait_for(move || {
            vm.wait();
            // After an abort, the data that is left is the output that nobody reads.
            if !was_aborted {
                vm.flush_vsock(Duration::MAX);
            }
        });
        self.vm.stop();
        ended
    }
}

fn record_error(error: &RunError, record: &CommandRecord) {
    match error {
        RunError::Guest(error @ (Error::Exec { .. } | Error::Refused { .. })) => {
            record.set(Cause::NotStarted.to_stats(), error.to_string());
        }
        RunError::Aborted(AbortReason::Timeout) => {
            record.set(Cause::Timeout.to_stats(), "the --timeout ran out".into());
        }
        _ => {}
    }
}

/// The time allowed for a boot. It is so long that only a hang reaches it.
fn boot_timeout() -> Duration {
    Duration::from_mins(if turnstile_emulator::is_emulated_host() { 10 } else { 1 })
}

/// Says what happened, and returns the exit status.
fn explain(error: RunError, has_started: bool, vm: &Vm) -> u8 {
    let with_console = |what: String| match vm.console_tail().trim() {
        "" => format!("{what}; the guest printed nothing"),
        tail => format!("{what}; the guest's last messages:\n{tail}"),
    };
    let when = if has_started { "before the run was over" } else { "before the command started" };
    let (status, message) = match error {
        RunError::Guest(Error::Exec { program, cause, .. }) => {
            let is_missing = cause.kind() == io::ErrorKind::NotFound;
            let status = if is_missing { failure::NOT_FOUND } else { failure::CANNOT_RUN };
            (status, format!("cannot run {}: {cause}", program.display()))
        }
        RunError::Guest(Error::Ended(End::Failed { reason, .. })) => (failure::HOST_FAILED, reason),
        RunError::Guest(Error::Ended(end)) => {
            (failure::HOST_FAILED, with_console(format!("{end} {when}")))
        }
        RunError::Guest(error @ Error::Agent { .. }) => {
            (failure::HOST_FAILED, with_console(error.to_string()))
        }
        RunError::Guest(error) => (failure::HOST_FAILED, error.to_string()),
        RunError::Host(failure) => (failure.status, failure.message),
        RunError::Aborted(AbortReason::SlowBoot) => {
            let seconds = boot_timeout().as_secs();
            (failure::HOST_FAILED, with_console(format!("the guest did not boot in {seconds} s")))
        }
        RunError::Aborted(AbortReason::Timeout) => {
            (KILLED, format!("the --timeout ran out {when}"))
        }
        RunError::Aborted(AbortReason::Signal(signal)) => {
            let stopped = format!("the VM was stopped {when}");
            // Whoever gives up on a boot wants to know how far it came.
            (128 + signal, if has_started { stopped } else { with_console(stopped) })
        }
        RunError::Aborted(AbortReason::NoThread) => {
            (failure::HOST_FAILED, "cannot start a thread".into())
        }
    };
    say!("{message}");
    status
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
