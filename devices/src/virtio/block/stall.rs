//! Decides whether calls that may block can be made on the queue's own thread.
//!
//! A buffered write usually takes microseconds, far less than handing it to another thread, but
//! blocks for milliseconds once the host throttles dirty pages. ext4 cannot say beforehand which
//! it will be, so calls are made inline until one proves slow.

use std::time::{Duration, Instant};

use turnstile_sys::ThreadUsage;

/// A sleep that is shorter than this, plus the time to copy, does no harm.
const SLOW: Duration = Duration::from_micros(500);

/// Copying at 250 MB/s, which any host beats even when it must allocate the pages.
const COPY_NANOS_PER_BYTE: u64 = 4;

/// Calls stay in the background for this many times a stall's length, so that stalls take
/// little of the thread's time.
const PENALTY: u32 = 8;

const MAX_PENALTY: Duration = Duration::from_secs(2);

pub(super) struct StallGuard {
    inline_from: Instant,
}

impl StallGuard {
    pub(super) fn new(now: Instant) -> Self {
        Self { inline_from: now }
    }

    pub(super) fn allows_inline(&self, now: Instant) -> bool {
        now >= self.inline_from
    }

    /// Learns from a call that has just stalled, inline or in the background.
    pub(super) fn record_stall(&mut self, stall: Duration, now: Instant) {
        let penalty = stall.saturating_mul(PENALTY).min(MAX_PENALTY);
        self.inline_from = self.inline_from.max(now + penalty);
    }
}

/// Tells a call that slept from one whose thread merely lost its CPU, as is common on a busy
/// host. Another thread would do no better there. It asks the kernel only after a slow call.
#[derive(Default)]
pub(super) struct SleepDetector {
    /// The most that this thread's count of sleeps can be, if no call has slept.
    explained: i64,
}

impl SleepDetector {
    /// Makes a detector for a thread that has slept before.
    pub(super) fn from_now() -> Self {
        Self { explained: ThreadUsage::now().sleeps }
    }

    /// The thread is about to wait for work.
    pub(super) fn expect_sleep(&mut self) {
        self.explained += 1;
    }

    /// Whether the call that has just moved `bytes` on this thread stalled.
    pub(super) fn stalled(&mut self, bytes: usize, took: Duration) -> bool {
        if !is_slow(bytes, took) {
            return false;
        }
        let sleeps = ThreadUsage::now().sleeps;
        sleeps > std::mem::replace(&mut self.explained, sleeps)
    }
}

/// The same for vCPUs, which sleep whenever their guest halts. Their count has to be read before
/// a call, which is done only for some time after a slow one.
#[derive(Default)]
pub(super) struct VcpuSleepDetector {
    calls_to_watch: u32,
    watched_call: Option<SleepDetector>,
}

impl VcpuSleepDetector {
    /// A host that throttles a writer stops it every few dozen pages.
    const CALLS_AFTER_A_SLOW_ONE: u32 = 256;

    pub(super) fn before_call(&mut self) {
        if self.calls_to_watch > 0 {
            self.calls_to_watch -= 1;
            self.watched_call = Some(SleepDetector::from_now());
        }
    }

    /// Whether the call that has just moved `bytes` on this thread is known to have stalled.
    pub(super) fn stalled(&mut self, bytes: usize, took: Duration) -> bool {
        if is_slow(bytes, took) {
            self.calls_to_watch = Self::CALLS_AFTER_A_SLOW_ONE;
        }
        self.watched_call.take().is_some_and(|mut detector| detector.stalled(bytes, took))
    }
}

fn is_slow(bytes: usize, took: Duration) -> bool {
    took > SLOW + Duration::from_nanos(bytes as u64 * COPY_NANOS_PER_BYTE)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_millis(2);

    #[test]
    fn a_stall_sends_calls_to_the_background_for_a_while() {
        let now = Instant::now();
        let mut guard = StallGuard::new(now);
        guard.record_stall(LONG, now);
        assert!(!guard.allows_inline(now + LONG));
        assert!(guard.allows_inline(now + LONG * PENALTY));
    }

    #[test]
    fn a_slow_call_is_a_stall_only_if_it_slept_and_was_no_large_copy() {
        let mut detector = SleepDetector::default();
        let before = ThreadUsage::now().sleeps;
        while ThreadUsage::now().sleeps == before {
            std::thread::sleep(LONG);
        }
        assert!(!detector.stalled(1 << 20, LONG));
        assert!(detector.stalled(4096, LONG));
        assert!(!detector.stalled(4096, LONG));
    }

    #[test]
    fn a_vcpu_stalls_by_a_sleep_within_a_call_and_not_by_one_between_calls() {
        let mut detector = VcpuSleepDetector::default();
        let mut slow_call = |sleeps| {
            std::thread::sleep(LONG);
            detector.before_call();
            if sleeps {
                std::thread::sleep(LONG);
            }
            detector.stalled(4096, LONG)
        };
        assert_eq!([false, false, true].map(&mut slow_call), [false, false, true]);
    }
}
