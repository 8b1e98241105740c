//! Runs COMMAND in the guest, and then shuts the guest down.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use turnstile::{End, Error, Vm};

use super::console::undelivered_message;
use super::outcome::{Cause, CommandOutcome, CommandRecord, KILLED};
use super::process::{RunError, attend};
use super::running::RunningVm;
use super::streams;
use super::watch::{AbortReason, Watch};
use crate::args::{CommandArgs, RunArgs};
use crate::emulate::boot_timeout;
use crate::failure::{self, Failure};
use crate::output::say;
use crate::signals::Signals;
use crate::terminal::{Size, Sizes};

/// A run of the command, as far as it has come.
struct Run<'a> {
    vm: &'a Arc<Vm>,
    watch: Watch,
    record: &'a CommandRecord,
    has_started: bool,
    /// Whether nothing that the guest holds can outlast it, so that it need not shut down.
    is_disposable: bool,
}

/// Returns the exit status. What goes wrong is said here, so that the reports are still made.
///
/// `on_start` is called once the command has started, before any of its output is passed on.
pub fn run(
    running: &RunningVm,
    args: &RunArgs,
    input: OwnedFd,
    sizes: Option<Sizes>,
    signals: &Signals,
    on_start: impl FnOnce(),
) -> Result<u8, Failure> {
    let RunningVm { vm, record, is_disposable, .. } = running;
    let size = sizes.as_ref().map(|sizes| sizes.recv().unwrap_or_default());
    let (run, outcome, shut_down) = signals.listen(|signals| {
        let mut watch = Watch::new(signals, sizes, args.stop_timeout)?;
        watch.stop_signal = args.command.stop_signal;
        let mut run = Run { vm, watch, record, has_started: false, is_disposable: *is_disposable };
        let outcome = run.execute(&args.command, size, input, on_start);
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
    if running.is_saved() {
        return Ok(outcome.map_or(0, |outcome| outcome.exit_status()));
    }
    let undelivered = vm.flush_vsock(Duration::ZERO);
    if let Ok(outcome) = &outcome {
        outcome.print_notices();
        if undelivered > 0 {
            say!("{}", undelivered_message(undelivered));
        }
    }
    let error = match (outcome, shut_down, end) {
        (Err(error), ..) => error,
        (Ok(outcome), _, End::Stopped) if *is_disposable => return Ok(outcome.exit_status()),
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
    let when =
        if run.has_started { "before the run was over" } else { "before the command started" };
    Ok(explain(error, when, run.has_started, vm))
}

impl Run<'_> {
    fn execute(
        &mut self,
        args: &CommandArgs,
        size: Option<Size>,
        input: OwnedFd,
        on_start: impl FnOnce(),
    ) -> Result<CommandOutcome, RunError> {
        let command = args.command(size).merge_output(streams::are_merged());
        let command = command.stdin(true).main_process(true);
        let watch = &mut self.watch;
        watch.boot_within(boot_timeout());
        let vm = Arc::clone(self.vm);
        // Logging waits for a full stderr, so it is left to the threads that signals do not need.
        let process = watch.wait_for(move || {
            vm.spawn(&command).inspect(|_| log::debug!("the command has started"))
        })??;
        self.has_started = true;
        on_start();
        attend(watch, process, input, args.timeout, |outcome| {
            self.record.set(outcome.to_stats(), outcome.message());
        })
    }

    fn shut_down(&mut self, outcome: &Result<CommandOutcome, RunError>) -> Result<(), AbortReason> {
        let was_aborted = matches!(outcome, Err(RunError::Aborted(_)));
        if self.is_disposable && outcome.is_ok() {
            self.vm.stop();
            return Ok(());
        }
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

/// Says what happened, and returns the exit status.
pub fn explain(error: RunError, when: &str, has_started: bool, vm: &Vm) -> u8 {
    let with_console = |what: String| match vm.console_tail().trim() {
        "" => format!("{what}; the guest printed nothing"),
        tail => format!("{what}; the guest's last messages:\n{tail}"),
    };
    let (status, message) = match error {
        RunError::Guest(Error::Ended(End::Failed { reason, .. })) => (failure::HOST_FAILED, reason),
        RunError::Guest(Error::Ended(end)) => {
            (failure::HOST_FAILED, with_console(format!("{end} {when}")))
        }
        RunError::Guest(error @ Error::Agent { .. }) => {
            (failure::HOST_FAILED, with_console(error.to_string()))
        }
        RunError::Guest(error) => {
            let failure = Failure::of_command(error);
            (failure.status, failure.message)
        }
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
