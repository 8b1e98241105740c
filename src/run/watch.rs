//! Waits for the guest, while it passes signals and window sizes on and keeps the deadlines.
//!
//! Each wait has a thread of its own, so that no guest can keep this one from ending the run.
//! Nothing is logged here, since a full stderr must not hold a signal up.

use std::collections::BTreeSet;
use std::iter;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use turnstile::Process;
use turnstile_sys::ActionError;

use super::streams;
use crate::signals::{Listener, RepeatedSignals};
use crate::terminal::{Size, Sizes};
use crate::threads;

/// Why a wait was given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AbortReason {
    SlowBoot,
    Timeout,
    Signal(u8),
    NoThread,
}

enum Event {
    Signal(u8),
    Resize(Size),
    /// The wait with this number is over.
    Done(u32),
}

enum Stage {
    Booting,
    Running(Arc<Process>),
    /// The command has ended. If that was in time, its output may wait for a slow reader.
    Draining {
        is_in_time: bool,
    },
    ShuttingDown,
}

pub struct Watch {
    /// The signal that the command gets in place of SIGTERM.
    pub stop_signal: Option<i32>,
    sender: Sender<Event>,
    events: Receiver<Event>,
    waits: u32,
    stage: Stage,
    deadline: Option<Instant>,
    stop_timeout: Duration,
    /// Why the run must end within `stop_timeout`, if it must.
    stop_reason: Option<AbortReason>,
    /// Whether the command has had the SIGTERM of its timeout.
    is_terminating: bool,
    repeated_signals: RepeatedSignals,
    /// The signals that have been passed on to the command.
    forwarded: BTreeSet<i32>,
    /// Whether a signal has come after there was a `stop_reason` already.
    must_stop_now: bool,
    /// The last window size that came while the guest was booting.
    size: Option<Size>,
}

impl Watch {
    pub fn new(
        signals: &Listener,
        sizes: Option<Sizes>,
        stop_timeout: Duration,
    ) -> Result<Self, ActionError> {
        let (sender, events) = mpsc::channel();
        let signals = signals.clone();
        relay(iter::from_fn(move || signals.next().ok()).map(Event::Signal), sender.clone())?;
        if let Some(sizes) = sizes {
            relay(sizes.into_iter().map(Event::Resize), sender.clone())?;
        }
        Ok(Self {
            stop_signal: None,
            is_terminating: false,
            sender,
            events,
            waits: 0,
            stage: Stage::Booting,
            deadline: None,
            stop_timeout,
            forwarded: BTreeSet::new(),
            stop_reason: None,
            repeated_signals: RepeatedSignals::default(),
            must_stop_now: false,
            size: None,
        })
    }

    /// Sets the time that the guest has to start the command.
    pub fn boot_within(&mut self, time: Duration) {
        self.deadline = Instant::now().checked_add(time);
    }

    /// From now on, signals and sizes are for `process`.
    pub fn set_running(&mut self, process: Arc<Process>, timeout: Option<Duration>) {
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.stage = Stage::Running(process);
        if let Some(size) = self.size.take() {
            self.resize(size);
        }
    }

    /// From now on, a signal means that the user will not wait much longer.
    ///
    /// A command that has ended on the user's request leaves the guest `--stop-timeout`.
    pub fn set_draining(&mut self, fatal_signal: Option<i32>) {
        if self.is_terminating && self.stop_reason.is_none() {
            self.stop_reason = Some(AbortReason::Timeout);
            self.allow_stop_timeout();
        }
        let request = match fatal_signal {
            Some(signal @ (libc::SIGHUP | libc::SIGINT | libc::SIGQUIT)) => signal,
            _ => libc::SIGTERM,
        };
        if self.stop_reason.is_none()
            && self.has_forwarded(request)
            && let Ok(signal) = u8::try_from(request)
        {
            self.stop_reason = Some(AbortReason::Signal(signal));
            self.allow_stop_timeout();
        }
        self.stage = Stage::Draining { is_in_time: self.stop_reason.is_none() };
    }

    /// A guest that is being stopped has `--stop-timeout` afresh, however long its output took.
    pub fn set_shutting_down(&mut self) {
        let has_failed_to_boot = matches!(self.stage, Stage::Booting);
        if self.stop_reason.is_some() || has_failed_to_boot {
            self.allow_stop_timeout();
        }
        self.stage = Stage::ShuttingDown;
    }

    pub fn must_stop_now(&self) -> bool {
        self.must_stop_now
    }

    pub fn has_forwarded(&self, signal: i32) -> bool {
        self.forwarded.contains(&signal)
    }

    pub fn has_timed_out(&self) -> bool {
        self.is_terminating || self.stop_reason == Some(AbortReason::Timeout)
    }

    /// Runs `wait` on a thread of its own and returns its result, unless the run is aborted first.
    pub fn wait_for<T: Send + 'static>(
        &mut self,
        wait: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, AbortReason> {
        self.waits += 1;
        let done = DoneGuard(self.sender.clone(), self.waits);
        let work = move || {
            let _done = done;
            wait()
        };
        let thread = threads::spawn("wait", work).map_err(|_| AbortReason::NoThread)?;
        loop {
            let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
            match self.events.recv_timeout(left.unwrap_or(Duration::MAX)) {
                Ok(Event::Done(number)) if number == self.waits => {
                    return Ok(threads::join(thread));
                }
                Ok(Event::Done(_)) => {}
                Ok(Event::Resize(size)) => self.resize(size),
                Ok(Event::Signal(signal)) => self.on_signal(signal)?,
                Err(_) => self.on_deadline()?,
            }
        }
    }

    fn on_deadline(&mut self) -> Result<(), AbortReason> {
        match (&self.stage, self.stop_reason) {
            (Stage::Booting, _) => Err(AbortReason::SlowBoot),
            (Stage::Running(process), None) if !self.is_terminating => {
                // The rest of `--stop-timeout` is for those that outlive the command, and for the disks.
                let grace = self.stop_timeout / 3;
                // If the VM has ended, the wait says so.
                let _ = process.terminate(grace);
                self.is_terminating = true;
                self.deadline = Instant::now().checked_add(grace);
                Ok(())
            }
            (Stage::Draining { is_in_time: true }, None | Some(AbortReason::Timeout))
                if streams::are_waiting_for_reader() =>
            {
                self.allow_stop_timeout();
                Ok(())
            }
            _ => self.begin_stop(AbortReason::Timeout),
        }
    }

    fn on_signal(&mut self, signal: u8) -> Result<(), AbortReason> {
        match &self.stage {
            Stage::Booting => Err(AbortReason::Signal(signal)),
            // `turnstile stop` sends this to a command that takes too long. A guest whose command
            // has ended has a deadline of its own.
            Stage::Draining { .. } | Stage::ShuttingDown if i32::from(signal) == libc::SIGKILL => {
                Ok(())
            }
            // A guest that is frozen kills nothing, so it gets a deadline too.
            Stage::Running(_) if i32::from(signal) == libc::SIGKILL => {
                self.forwarded.insert(libc::SIGKILL);
                self.begin_stop(AbortReason::Signal(signal))
            }
            Stage::Running(process) if !self.repeated_signals.count(signal) => {
                self.forwarded.insert(signal.into());
                let stop_signal = self.stop_signal.unwrap_or(libc::SIGTERM);
                if i32::from(signal) == libc::SIGTERM {
                    self.forwarded.insert(stop_signal);
                }
                // If the VM has ended, the wait says so.
                let _ = match signal.into() {
                    key @ (libc::SIGINT | libc::SIGQUIT) => process.signal_group(key),
                    libc::SIGTERM => process.signal(stop_signal),
                    other => process.signal(other),
                };
                Ok(())
            }
            _ => self.begin_stop(AbortReason::Signal(signal)),
        }
    }

    /// Kills the command, and leaves `--stop-timeout` for the rest. A second call gives up.
    fn begin_stop(&mut self, cause: AbortReason) -> Result<(), AbortReason> {
        if let Some(first) = self.stop_reason.replace(cause) {
            self.must_stop_now |= matches!(cause, AbortReason::Signal(_));
            // A signal outranks a deadline that follows from it.
            let cause = if let AbortReason::Signal(_) = first { first } else { cause };
            self.stop_reason = Some(cause);
            return Err(cause);
        }
        if let Stage::Running(process) = &self.stage {
            // If the VM has ended, the wait says so.
            let _ = process.signal(libc::SIGKILL);
        }
        self.allow_stop_timeout();
        Ok(())
    }

    fn allow_stop_timeout(&mut self) {
        self.deadline = Instant::now().checked_add(self.stop_timeout);
    }

    fn resize(&mut self, size: Size) {
        match &self.stage {
            // If the VM has ended, the wait says so.
            Stage::Running(process) => _ = process.resize(size.rows, size.columns),
            _ => self.size = Some(size),
        }
    }
}

/// Ends a wait, also if its thread panics.
struct DoneGuard(Sender<Event>, u32);

impl Drop for DoneGuard {
    fn drop(&mut self) {
        // Nobody receives once the run is over.
        let _ = self.0.send(Event::Done(self.1));
    }
}

fn relay(
    events: impl Iterator<Item = Event> + Send + 'static,
    to: Sender<Event>,
) -> Result<(), ActionError> {
    threads::spawn("relay", move || {
        for event in events {
            if to.send(event).is_err() {
                break;
            }
        }
    })?;
    Ok(())
}
