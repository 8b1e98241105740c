//! Decides whether an idle queue's thread spins or sleeps.
//!
//! Spinning saves the guest an exit and the host a wake-up, but only if the next request comes
//! soon, and only on a core that nobody else wants. So a thread spins only after a short sleep,
//! and each spin in vain multiplies the number of sleeps before the next try. A guest that is
//! quick while the thread sleeps, and silent while it spins, needs the thread's core.

use std::time::{Duration, Instant};

use turnstile_sys::ThreadUsage;

/// Longer than a guest takes from one completion to its next request, interrupt included.
const WINDOW: Duration = Duration::from_micros(50);

/// After a sleep the guest is still paying for its doorbell, and under another hypervisor that takes
/// longer than a whole window.
const WINDOW_AFTER_SLEEP: Duration = Duration::from_micros(150);

/// At worst, one idle spell in this many is spent spinning.
const MAX_BACKOFF: u32 = 4096;

/// No core is spare if so many spins in a row find nothing, each after a short sleep.
const MISSES_WITHOUT_CORE: u32 = 4;

/// So many spins must then find work, with no such miss between, for a core to count as spare.
const HITS_WITH_CORE: u32 = 16;

/// This much work counts as one sleep: beside large requests a spin in vain costs little.
const WORK_PER_SLEEP: Duration = Duration::from_micros(20);

/// What one thread has learnt of whether spinning is worthwhile.
#[derive(Default)]
pub struct Poller {
    sleeps_left: u32,
    backoff: u32,
    hits: u32,
    misses: u32,
    lacks_core: bool,
    idle_since: Option<Instant>,
    woke_at: Option<Instant>,
    preemption: PreemptionWatch,
}

impl Poller {
    /// The thread has slept until `now`.
    pub fn woke(&mut self, now: Instant) {
        self.woke_at = Some(now);
        self.preemption = PreemptionWatch::Awake(now);
    }

    /// Whether spinning takes a core from the guest or from others.
    pub fn lacks_core(&self) -> bool {
        self.lacks_core
    }

    /// Counts each of the `requests` that another thread serves as a sleep. Returns whether the
    /// next [`Self::spin`] will try again.
    pub(super) fn skip(&mut self, requests: u16) -> bool {
        self.idle_since = None;
        self.sleeps_left = self.sleeps_left.saturating_sub(requests.into());
        self.sleeps_left == 0
    }

    /// Spins until `ready`, unless that is likely to be in vain. Returns whether it became ready.
    /// `now` follows the clock, which spares the caller a reading once there is work.
    pub fn spin(&mut self, now: &mut Instant, mut ready: impl FnMut() -> bool) -> bool {
        let has_slept = self.woke_at.is_some();
        if !self.is_worth_a_try(*now) {
            return false;
        }
        let deadline = *now + if has_slept { WINDOW_AFTER_SLEEP } else { WINDOW };
        while !ready() {
            if *now >= deadline {
                self.idle_since = Some(*now);
                if has_slept {
                    self.hits = 0;
                    self.misses = self.misses.saturating_add(1);
                    self.lacks_core |= self.misses >= MISSES_WITHOUT_CORE;
                }
                self.back_off();
                return false;
            }
            // No PAUSE: where this host is itself a guest, a run of them is an exit.
            *now = Instant::now();
        }
        self.misses = 0;
        self.hits = self.hits.saturating_add(1);
        self.lacks_core &= self.hits < HITS_WITH_CORE;
        // Only the usual window shows that the guest is quick.
        if !has_slept && !self.lacks_core {
            self.backoff = 0;
        }
        true
    }

    fn is_worth_a_try(&mut self, now: Instant) -> bool {
        let idle_since = self.idle_since.replace(now);
        let Some(woke_at) = self.woke_at.take() else {
            if self.sleeps_left == 0 && self.preemption.has_lost_core(now) {
                self.hits = 0;
                self.lacks_core = true;
                self.backoff = MAX_BACKOFF;
                self.back_off();
            }
            return self.sleeps_left == 0;
        };
        if self.sleeps_left > 0 {
            let worth = (now - woke_at).as_micros() / WORK_PER_SLEEP.as_micros();
            let worth = worth.try_into().unwrap_or(u32::MAX).max(1);
            self.sleeps_left = self.sleeps_left.saturating_sub(worth);
            return false;
        }
        idle_since.is_none_or(|since| woke_at - since < WINDOW_AFTER_SLEEP)
    }

    fn back_off(&mut self) {
        self.sleeps_left = self.backoff;
        self.backoff = (4 * self.backoff).clamp(1, MAX_BACKOFF);
    }
}

/// Notices that a thread which spins with success has to take turns on its core. Its doorbell is
/// off meanwhile, so requests wait for other threads' time slices.
#[derive(Default)]
enum PreemptionWatch {
    #[default]
    Unstarted,
    /// The thread has not been awake for long enough to be worth a system call.
    Awake(Instant),
    Measuring(Instant, ThreadUsage),
}

impl PreemptionWatch {
    const DELAY: Duration = Duration::from_millis(1);

    /// Several of the scheduler's time slices.
    const PERIOD: Duration = Duration::from_millis(16);

    fn has_lost_core(&mut self, now: Instant) -> bool {
        match *self {
            Self::Unstarted => *self = Self::Awake(now),
            Self::Awake(since) if now >= since + Self::DELAY => {
                *self = Self::Measuring(now, ThreadUsage::now());
            }
            Self::Measuring(since, before) if now >= since + Self::PERIOD => {
                let after = ThreadUsage::now();
                *self = Self::Measuring(now, after);
                let ran = after.cpu_time.saturating_sub(before.cpu_time);
                return after.preemptions > before.preemptions && ran < (now - since) * 2 / 3;
            }
            _ => {}
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;

    use super::*;

    /// How many of `spells` idle spells are spent spinning, if work comes during a spin or only
    /// once the thread has slept for `sleep`.
    fn spins(poller: &mut Poller, spells: u32, ready: bool, sleep: Duration) -> usize {
        let mut count = 0;
        for _ in 0..spells {
            let mut looked = false;
            let mut now = Instant::now();
            let found = poller.spin(&mut now, || {
                looked = true;
                ready
            });
            // Other tests compete for this thread's core.
            poller.preemption = PreemptionWatch::Unstarted;
            if !found {
                poller.woke(now + sleep);
            }
            count += usize::from(looked);
        }
        count
    }

    #[test]
    fn a_slow_guest_is_polled_once_and_says_nothing_of_the_core() {
        let mut poller = Poller::default();
        assert_eq!(spins(&mut poller, 1000, false, 10 * WINDOW), 1);
        assert!(!poller.lacks_core());
    }

    #[test]
    fn a_guest_that_runs_only_while_the_thread_sleeps_is_hardly_polled_until_it_has_a_core() {
        let mut poller = Poller::default();
        assert!(spins(&mut poller, 1000, false, WINDOW) < 10);
        assert!(poller.lacks_core());
        spins(&mut poller, MAX_BACKOFF + 2 * HITS_WITH_CORE, true, WINDOW);
        assert!(!poller.lacks_core());
        assert_eq!(spins(&mut poller, 1000, true, WINDOW), 1000);
    }

    #[test]
    fn a_guest_that_answers_only_the_longer_spin_after_a_sleep_has_a_core() {
        let mut poller = Poller::default();
        for _ in 0..1000 {
            let mut now = Instant::now();
            let has_slept = poller.woke_at.is_some();
            poller.preemption = PreemptionWatch::Unstarted;
            if !poller.spin(&mut now, || has_slept) {
                poller.woke(now + WINDOW);
            }
        }
        assert!(!poller.lacks_core());
    }

    #[test]
    fn a_long_stretch_of_work_earns_a_try_at_once() {
        let mut poller = Poller { sleeps_left: MAX_BACKOFF, ..Poller::default() };
        let start = Instant::now();
        poller.woke(start);
        poller.spin(&mut (start + WORK_PER_SLEEP * MAX_BACKOFF), || true);
        assert_eq!(spins(&mut poller, 1, true, WINDOW), 1);
    }

    #[test]
    fn a_thread_that_shares_its_core_stops_spinning_although_it_finds_work() {
        crate::testing::keep_to_one_core();
        let done = AtomicBool::new(false);
        let mut poller = Poller::default();
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
            let deadline = Instant::now() + Duration::from_secs(10);
            while Instant::now() < deadline && poller.spin(&mut Instant::now(), || true) {}
            done.store(true, Ordering::Relaxed);
        });
        assert!(poller.lacks_core());
    }
}
