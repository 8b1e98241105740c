//! Keeps this kernel's real-time clock equal to another machine's.
//!
//! A guest follows its host in this way, and the emulated host follows the real one.

use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};
use std::{io, mem, thread};

use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// The time between two corrections.
pub const INTERVAL: Duration = Duration::from_secs(1);

/// A clock that is further behind is stepped, since `make` would find files from the future.
const MAX_LAG_NS: i64 = 1_000_000;

/// A clock that is further ahead is stepped. Up to here it is slowed, so that time does not go back.
const MAX_LEAD_NS: i64 = 50_000_000;

/// A reading that was delayed corrects too little, so a step is checked up to so many times.
const MAX_STEPS: usize = 4;

const NS_PER_SECOND: i64 = 1_000_000_000;

/// The real-time clock, in nanoseconds since 1970.
pub fn now_ns() -> i64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// Follows the clock that `read_reference` reads, in the unit of [`now_ns`].
pub struct ClockSync<F> {
    read_reference: F,
    /// A timer that never expires, and is cancelled whenever the clock is set.
    set_detector: OwnedFd,
}

#[derive(Debug, PartialEq, Eq)]
enum Correction {
    Step(i64),
    Slew(i64),
}

impl<F: FnMut() -> io::Result<i64>> ClockSync<F> {
    /// Sets the clock for the first time.
    pub fn start(read_reference: F) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let set_detector = timerfd_create(TimerfdClockId::Realtime, flags)?;
        let never = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec { tv_sec: i64::MAX / NS_PER_SECOND - 1, tv_nsec: 0 },
        };
        let flags = TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET;
        timerfd_settime(&set_detector, flags, &never)?;
        let mut follower = Self { read_reference, set_detector };
        follower.correct()?;
        Ok(follower)
    }

    /// Corrects the clock until another program takes it over.
    pub fn run(mut self) -> io::Result<()> {
        loop {
            thread::sleep(INTERVAL);
            if self.is_taken_over()? {
                return Ok(());
            }
            self.correct()?;
        }
    }

    /// Whether another program has set the clock, or disciplines it as an NTP client does.
    pub fn is_taken_over(&self) -> io::Result<bool> {
        Ok(self.was_set() || adjtimex(|_| {})?.status & libc::STA_UNSYNC == 0)
    }

    /// Whether the clock has been set since the last call.
    fn was_set(&self) -> bool {
        rustix::io::read(&self.set_detector, &mut [0; 8]) == Err(Errno::CANCELED)
    }

    /// Steps or slews the clock to the reference.
    pub fn correct(&mut self) -> io::Result<()> {
        for _ in 0..MAX_STEPS {
            let before = now_ns();
            let reference = (self.read_reference)()?;
            match correction(before, reference, now_ns()) {
                Correction::Step(offset) => {
                    step(offset)?;
                    // This step must not be taken for another program's.
                    self.was_set();
                }
                Correction::Slew(offset) => return slew(offset),
            }
        }
        Ok(())
    }
}

/// What to do about a `reference` that was read between `before` and `after` by this clock.
fn correction(before: i64, reference: i64, after: i64) -> Correction {
    // Only the part of the offset that no delay can explain is corrected.
    let offset = reference.saturating_sub(reference.max(before).min(after));
    if (-MAX_LEAD_NS..=MAX_LAG_NS).contains(&offset) {
        // Half, because the kernel may still be applying the last slew.
        Correction::Slew(offset / 2)
    } else {
        Correction::Step(offset)
    }
}

fn step(offset_ns: i64) -> io::Result<()> {
    adjtimex(|request| {
        request.modes = libc::ADJ_SETOFFSET;
        request.time.tv_sec = offset_ns.div_euclid(NS_PER_SECOND);
        request.time.tv_usec = offset_ns.rem_euclid(NS_PER_SECOND) / 1000;
    })?;
    Ok(())
}

fn slew(offset_ns: i64) -> io::Result<()> {
    adjtimex(|request| {
        request.modes = libc::ADJ_OFFSET_SINGLESHOT;
        request.offset = offset_ns / 1000;
    })?;
    Ok(())
}

fn adjtimex(fill: impl FnOnce(&mut libc::timex)) -> io::Result<libc::timex> {
    // SAFETY: the struct holds only integers, and all zeroes ask for no change.
    let mut request: libc::timex = unsafe { mem::zeroed() };
    fill(&mut request);
    // SAFETY: the call reads and writes one `timex`.
    if unsafe { libc::adjtimex(&raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(request)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_000_000;

    #[test]
    fn a_slow_reading_is_not_taken_for_an_offset() {
        for reference in [0, 300 * MS, 900 * MS] {
            assert_eq!(correction(0, reference, 900 * MS), Correction::Slew(0));
        }
    }

    #[test]
    fn a_lag_is_stepped_and_a_small_lead_is_slewed() {
        assert_eq!(correction(0, 1500 * MS, MS), Correction::Step(1499 * MS));
        assert_eq!(correction(20 * MS, 0, 21 * MS), Correction::Slew(-10 * MS));
        assert_eq!(correction(1500 * MS, 0, 1501 * MS), Correction::Step(-1500 * MS));
    }
}
