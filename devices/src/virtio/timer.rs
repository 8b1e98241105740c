//! A timer that ends the sleep of a queue's thread.
//!
//! A timeout on each sleep would reprogram the host's clock twice a sleep. This timer runs on
//! across sleeps, and is set only when its expiry no longer suits.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use turnstile_sys::sandbox::{Rule, Sysno};

/// The system calls of a [`Timer`].
pub(super) const USE_TIMERS: Rule = Rule::Calls(&[Sysno::timerfd_create, Sysno::timerfd_settime]);

/// A one-shot timer. Nothing reads its descriptor, so that must be watched edge-triggered.
pub(super) struct Timer {
    fd: OwnedFd,
    expiry: Option<Instant>,
}

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self { fd, expiry: None })
    }

    /// Makes sure of an expiry that is yet to come: within `window`, or at once if that is over.
    pub(super) fn expire_within(&mut self, window: RangeInclusive<Instant>) -> io::Result<()> {
        let now = Instant::now();
        if self.expiry.is_some_and(|expiry| now < expiry && window.contains(&expiry)) {
            return Ok(());
        }
        self.expire_at(*window.end(), now)
    }

    /// Replaces the expiry. `now` is a recent reading of the clock.
    pub(super) fn expire_at(&mut self, expiry: Instant, now: Instant) -> io::Result<()> {
        // Zero would stop the timer.
        let wait = (expiry - now).max(Duration::from_nanos(1));
        self.expiry = Some(now + wait);
        self.set(wait)
    }

    pub(super) fn stop(&mut self) -> io::Result<()> {
        if self.expiry.take().is_some() { self.set(Duration::ZERO) } else { Ok(()) }
    }

    fn set(&self, wait: Duration) -> io::Result<()> {
        let it_value = wait.try_into().map_err(io::Error::other)?;
        let time = Itimerspec { it_value, it_interval: Default::default() };
        timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &time)?;
        Ok(())
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
