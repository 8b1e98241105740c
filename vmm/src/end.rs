//! How a run ends, and how the threads of a VM learn of it.

use std::fmt;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use turnstile_sys::Event;
use turnstile_sys::threads::StartFailureHandler;

/// How long a guest runs on after it has reported a panic, unless it resets.
const PANIC_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a VM ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The guest powered off.
    PowerOff,
    /// The guest asked for a reset. A microVM does not start again by itself.
    Reboot,
    /// The guest's kernel panicked.
    Panic,
    /// A vCPU faulted while it handled a double fault.
    TripleFault,
    /// [`Vm::stop`](crate::Vm::stop) was called.
    Stopped,
    /// KVM or Turnstile failed, or a guest that shut down could not write its data.
    #[non_exhaustive]
    Failed {
        /// What went wrong.
        reason: String,
    },
}

impl End {
    pub(crate) fn failed(reason: impl Into<String>) -> Self {
        Self::Failed { reason: reason.into() }
    }
}

impl fmt::Display for End {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::PowerOff => "the guest powered off",
            Self::Reboot => "the guest rebooted",
            Self::Panic => "the guest kernel panicked",
            Self::TripleFault => "the guest had a triple fault",
            Self::Stopped => "the VM was stopped",
            Self::Failed { reason } => reason,
        })
    }
}

/// An end that any thread may declare, test or wait for. The first one stands.
pub(crate) struct EndLatch {
    end: OnceLock<End>,
    declared: Event,
    /// When the guest reported a panic, which is then the end whatever is declared.
    panicked_at: OnceLock<Instant>,
    reported: Event,
}

impl EndLatch {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            end: OnceLock::new(),
            declared: Event::new()?,
            panicked_at: OnceLock::new(),
            reported: Event::new()?,
        })
    }

    /// Settles the end, but leaves the guest running: Linux reports a panic before it flushes its
    /// console, and has by then printed nothing of a double fault or an NMI.
    pub(crate) fn report_panic(&self) {
        if self.panicked_at.set(Instant::now()).is_ok() {
            self.reported.raise();
        }
    }

    /// How much longer a guest that has reported a panic may run.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        self.panicked_at.get().map(|since| PANIC_TIMEOUT.saturating_sub(since.elapsed()))
    }

    /// A descriptor that stays readable once a panic has been reported.
    pub(crate) fn report_fd(&self) -> BorrowedFd<'_> {
        self.reported.fd()
    }

    pub(crate) fn declare(&self, end: End) {
        let end = if self.panicked_at.get().is_some() { End::Panic } else { end };
        if self.end.set(end).is_ok() {
            self.declared.raise();
        }
    }

    /// Ends the VM, with the name `id`, if that device cannot start.
    pub(crate) fn on_start_failure(self: &Arc<Self>, id: &str) -> StartFailureHandler {
        let latch = Arc::clone(self);
        let id = id.to_owned();
        Box::new(move |cause| latch.declare(End::failed(format!("cannot start {id}: {cause}"))))
    }

    pub(crate) fn get(&self) -> Option<&End> {
        self.end.get()
    }

    pub(crate) fn wait(&self) -> &End {
        self.end.wait()
    }

    /// A descriptor that stays readable once there is an end.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.declared.fd()
    }

    /// Runs one thread's work, and ends the VM if that panics, so that nobody waits for ever.
    pub(crate) fn guard(&self, work: impl FnOnce()) {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
            self.declare(End::failed("a thread of the VM panicked"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reported_panic_leaves_the_guest_running_and_is_the_end_whatever_follows() {
        for next in [End::Reboot, End::PowerOff, End::Stopped] {
            let latch = EndLatch::new().unwrap();
            assert_eq!(latch.time_left(), None);
            latch.report_panic();
            assert!(latch.get().is_none() && latch.time_left().is_some());
            latch.declare(next);
            assert_eq!(latch.get(), Some(&End::Panic));
        }
    }
}
