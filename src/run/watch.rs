//! Waits for the guest, while it passes signals and window sizes on and keeps the deadlines.
//!
//! Each wait has a thread of its own, so that no guest can keep this one from ending the run.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, iter, panic, thread};

use turnstile::Process;

use super::streams;
use crate::signals::{Listener, RepeatedSignals};
use crate::terminal::{Size, Sizes};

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
    sender: Sender<Event>,
    events: Receiver<Event>,
    waits: u32,
    stage: Stage,
    deadline: Option<Instant>,
    stop_timeout: Duration,
    /// Why the guest has been told to hurry, if it has.
    hurry: Option<AbortReason>,
    repeated_signals: RepeatedSignals,
    /// The signals that have been passed on to the command.
    forwarded: BTreeSet<i32>,
    /// Whether a signal has come while the guest was hurrying already.
    must_stop_now: bool,
    /// The last one that came while the guest was booting.
    size: Option<Size>,
}

impl Watch {
    pub fn new(
        signals: &Listener,
        sizes: Option<Sizes>,
        stop_timeout: Duration,
    ) -> io::Result<Self> {
        let ((sender, events), signals) = (mpsc::channel(), signals.clone());
        relay(iter::from_fn(move || signals.next().ok()).map(Event::Signal), sender.clone())?;
        sizes
            .map(|sizes| relay(sizes.into_iter().map(Event::Resize), sender.clone()))
            .transpose()?;
        Ok(Self {
            sender,
            events,
            waits: 0,
            stage: Stage::Booting,
            deadline: None,
            stop_timeout,
            forwarded: BTreeSet::new(),
            hurry: None,
            repeated_signals: RepeatedSignals::default(),
            must_stop_now: false,
            size: None,
        })
    }

    pub fn boot_within(&mut self, time: Duration) {
        self.deadline = Instant::now().checked_add(time);
    }

    /// From now on, signals and sizes are for `process`.
    pub fn follow(&mut self, process: Arc<Process>, timeout: Option<Duration>) {
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.stage = Stage::Running(process);
        self.size.take().into_iter().for_each(|size| self.resize(size));
    }

    /// From now on, a signal means that the user will not wait much longer.
    ///
    /// A command that has ended on the user's request leaves the guest `--stop-timeout`.
    pub fn drain(&mut self, fatal_signal: Option<i32>) {
        let request = match fatal_signal {
            Some(signal @ (libc::SIGHUP | libc::SIGINT | libc::SIGQUIT)) => signal,
            _ => libc::SIGTERM,
        };
        if self.hurry.is_none()
            && self.has_forwarded(request)
            && let Ok(signal) = u8::try_from(request)
        {
            self.hurry = Some(AbortReason::Signal(signal));
            self.allow_stop_timeout();
        }
        self.stage = Stage::Draining { is_in_time: self.hurry.is_none() };
    }

    /// A guest that has been told to hurry has `--stop-timeout` afresh, however long its output took.
    pub fn shut_down(&mut self) {
        let has_failed_to_boot = matches!(self.stage, Stage::Booting);
        if self.hurry.is_some() || has_failed_to_boot {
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
        self.hurry == Some(AbortReason::Timeout)
    }

    /// Returns what `wait` does, unless the run is cut short first.
    pub fn until<S: Send + Sync + 'static, T: Send + 'static>(
        &mut self,
        subject: Arc<S>,
        wait: impl FnOnce(&S) -> T + Send + 'static,
    ) -> Result<T, AbortReason> {
        self.waits += 1;
        let done = DoneGuard(self.sender.clone(), self.waits);
        let work = move || (wait(&subject), done).0;
        let thread = thread::Builder::new().spawn(work).map_err(|_| AbortReason::NoThread)?;
        loop {
            let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
            match self.events.recv_timeout(left.unwrap_or(Duration::MAX)) {
                Ok(Event::Done(number)) if number == self.waits => {
                    return Ok(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
                }
                Ok(Event::Done(_)) => {}
                Ok(Event::Resize(size)) => self.resize(size),
                Ok(Event::Signal(signal)) => self.take(signal)?,
                Err(_) => self.expire()?,
            }
        }
    }

    fn expire(&mut self) -> Result<(), AbortReason> {
        match (&self.stage, self.hurry) {
            (Stage::Booting, _) => Err(AbortReason::SlowBoot),
            (Stage::Draining { is_in_time: true }, None | Some(AbortReason::Timeout))
                if streams::wait_for_reader() =>
            {
                self.allow_stop_timeout();
                Ok(())
            }
            _ => self.hasten(AbortReason::Timeout),
        }
    }

    fn take(&mut self, signal: u8) -> Result<(), AbortReason> {
        match &self.stage {
            Stage::Booting => Err(AbortReason::Signal(signal)),
            Stage::Running(process) if !self.repeated_signals.is_shown_by(signal) => {
                self.forwarded.insert(signal.into());
                // If the VM has ended, the wait says so.
                let _ = match signal.into() {
                    key @ (libc::SIGINT | libc::SIGQUIT) => process.signal_group(key),
                    other => process.signal(other),
                };
                Ok(())
            }
            _ => self.hasten(AbortReason::Signal(signal)),
        }
    }

    /// Kills the command, and leaves `--stop-timeout` for the rest. A second call gives up.
    fn hasten(&mut self, cause: AbortReason) -> Result<(), AbortReason> {
        if let Some(first) = self.hurry.replace(cause) {
            self.must_stop_now |= matches!(cause, AbortReason::Signal(_));
            // A signal outranks a deadline that follows from it.
            let cause = if let AbortReason::Signal(_) = first { first } else { cause };
            return Err(*self.hurry.insert(cause));
        }
        if let Stage::Running(process) = &self.stage {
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
            Stage::Running(process) => _ = process.resize(size.rows, size.columns),
            _ => self.size = Some(size),
        }
    }
}

/// Ends a wait, also if its thread panics.
struct DoneGuard(Sender<Event>, u32);

impl Drop for DoneGuard {
    fn drop(&mut self) {
        let _ = self.0.send(Event::Done(self.1));
    }
}

fn relay(
    mut events: impl Iterator<Item = Event> + Send + 'static,
    to: Sender<Event>,
) -> io::Result<()> {
    let work = move || events.all(|event| to.send(event).is_ok());
    thread::Builder::new().name("relay".into()).spawn(work).map(drop)
}
