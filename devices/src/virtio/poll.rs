//! Decides whether an idle queue's thread spins or sleeps.
//!
//! Spinning saves the guest an exit and the host a wake-up, but only if the next request comes
//! soon. So each spin in vain doubles the number of sleeps before the next try. A busy guest
//! is always polled; a slow one, or one that has no core to run on, nearly never.

use std::time::{Duration, Instant};

/// Longer than a guest takes from one completion to its next request, interrupt included.
const WINDOW: Duration = Duration::from_micros(50);

/// After a sleep the guest is still paying for its doorbell, and under another hypervisor that takes
/// longer than a whole window.
const WINDOW_AFTER_SLEEP: Duration = Duration::from_micros(150);

/// At worst, one idle spell in this many is spent spinning.
const MAX_BACKOFF: u32 = 256;

/// This much work counts as one sleep: beside large requests a spin in vain costs little.
const WORK_PER_SLEEP: Duration = Duration::from_micros(20);

/// What one thread has learnt of whether spinning is worthwhile.
#[derive(Default)]
pub struct Poller {
    sleeps_left: u32,
    backoff: u32,
    woke_at: Option<Instant>,
}

impl Poller {
    /// The thread has slept until `now`.
    pub fn woke(&mut self, now: Instant) {
        self.woke_at = Some(now);
    }

    /// Spins until `ready`, unless that has been in vain lately. Returns whether it became ready.
    /// `now` follows the clock, which spares the caller a reading once there is work.
    pub fn spin(&mut self, now: &mut Instant, mut ready: impl FnMut() -> bool) -> bool {
        let worked = self.woke_at.take().map(|woke_at| *now - woke_at);
        let has_slept = worked.is_some();
        if self.sleeps_left > 0 {
            let worth = worked.unwrap_or_default().as_micros() / WORK_PER_SLEEP.as_micros();
            self.sleeps_left =
                self.sleeps_left.saturating_sub(worth.try_into().unwrap_or(u32::MAX).max(1));
            return false;
        }
        let deadline = *now + if has_slept { WINDOW_AFTER_SLEEP } else { WINDOW };
        while !ready() {
            if *now >= deadline {
                self.sleeps_left = self.backoff;
                self.backoff = (2 * self.backoff).clamp(1, MAX_BACKOFF);
                return false;
            }
            // No PAUSE: where this host is itself a guest, a run of them is an exit.
            *now = Instant::now();
        }
        // Only the usual window shows that the guest is quick.
        if !has_slept {
            self.backoff = 0;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `spells` idle spells are spent spinning, if work comes in time or never.
    fn spins(poller: &mut Poller, spells: u32, ready: bool) -> usize {
        let spun = |_: &u32| {
            let mut looked = false;
            poller.spin(&mut Instant::now(), || {
                looked = true;
                ready
            });
            looked
        };
        (0..spells).filter(spun).count()
    }

    #[test]
    fn a_slow_guest_is_hardly_polled_and_a_busy_one_soon_always() {
        let mut poller = Poller::default();
        assert!(spins(&mut poller, 1000, false) < 20);
        spins(&mut poller, MAX_BACKOFF, true);
        assert_eq!(spins(&mut poller, 1000, true), 1000);
    }

    #[test]
    fn a_long_stretch_of_work_earns_a_try_at_once() {
        let mut poller = Poller { sleeps_left: MAX_BACKOFF, ..Poller::default() };
        let start = Instant::now();
        poller.woke(start);
        poller.spin(&mut (start + WORK_PER_SLEEP * MAX_BACKOFF), || true);
        assert_eq!(spins(&mut poller, 1, true), 1);
    }
}
