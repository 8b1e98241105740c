//! What devices count. A queue's thread writes its counters, and any thread may read them.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use turnstile_sys as sys;

use crate::working_set::WorkingSet;

/// A count with one writer at a time, which spares the hot path a locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds `amount`.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    /// The count so far.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Durations, in buckets that double: bucket `n` holds those under 2<sup>n</sup> ns that no
/// earlier bucket holds, and the last holds all the rest.
#[derive(Debug)]
pub struct Histogram {
    buckets: [Counter; Self::BUCKETS],
    total_ns: Counter,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { buckets: std::array::from_fn(|_| Counter::default()), total_ns: Counter::default() }
    }
}

impl Histogram {
    /// Enough for a request that takes minutes.
    pub const BUCKETS: usize = 40;

    /// Counts one duration.
    #[inline]
    pub fn record(&self, duration: Duration) {
        let nanos = nanos(duration);
        let bits = (u64::BITS - nanos.leading_zeros()) as usize;
        self.buckets[bits.min(Self::BUCKETS - 1)].add(1);
        self.total_ns.add(nanos);
    }

    /// The count in each bucket.
    pub fn counts(&self) -> [u64; Self::BUCKETS] {
        std::array::from_fn(|bucket| self.buckets[bucket].get())
    }

    /// The sum of all durations, in nanoseconds.
    pub fn total_ns(&self) -> u64 {
        self.total_ns.get()
    }
}

#[inline]
fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// What only the queues of a disk count. The times leave out any wait for a rate limit.
#[derive(Debug, Default)]
pub struct DiskCounters {
    /// The time of each read that succeeded.
    pub reads: Histogram,
    /// The time of each write that succeeded.
    pub writes: Histogram,
    /// The time of each flush that succeeded.
    pub flushes: Histogram,
    /// The parts of the disk that have been read.
    pub working_set: WorkingSet,
}

/// The counters of one device.
#[derive(Debug)]
pub struct DeviceCounters {
    /// Accesses to the device's registers, doorbells apart. Each is an exit to user space.
    pub register_accesses: Counter,
    /// The counters of each queue.
    pub queues: Vec<Arc<QueueCounters>>,
}

/// The counters of one virtqueue, on cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct QueueCounters {
    /// Requests completed, with or without an error.
    pub requests: Counter,
    /// Bytes delivered to the guest.
    pub bytes_read: Counter,
    /// Bytes accepted from the guest.
    pub bytes_written: Counter,
    /// Flushes completed.
    pub flushes: Counter,
    /// Requests that would have blocked the queue's thread, and were served in the background.
    pub deferred: Counter,
    /// Requests that waited for a rate limit.
    pub throttled: Counter,
    /// The time during which any request waits for a rate limit, counted as each wait begins.
    pub throttled_ns: Counter,
    /// Doorbell writes by the guest.
    pub notifications: Counter,
    /// Interrupts raised.
    pub interrupts: Counter,
    /// Requests that failed, and times that the ring was found broken.
    pub errors: Counter,
    /// The time from taking a request off the ring to putting it back.
    pub latency: Histogram,
    /// Set by the first request to a disk, so that the queues of other devices stay small.
    pub disk: OnceLock<Box<DiskCounters>>,
    /// When the last of the waits in `throttled_ns` ends.
    throttled_until: Mutex<Option<Instant>>,
    last_error: Mutex<Option<String>>,
    last_write_error: Mutex<Option<String>>,
}

impl QueueCounters {
    /// Counts a request that a rate limit holds from `now` until `due`, if that is later.
    #[inline]
    pub fn record_throttling(&self, now: Instant, due: Instant) {
        if due <= now {
            return;
        }
        let mut until = sys::lock(&self.throttled_until);
        let counted_until = until.map_or(now, |until| until.max(now));
        self.throttled_ns.add(nanos(due.saturating_duration_since(counted_until)));
        *until = Some(due.max(counted_until));
        self.throttled.add(1);
    }

    /// Counts an error, and keeps its text in place of the last.
    pub fn record_error(&self, error: &dyn Display) {
        self.errors.add(1);
        *sys::lock(&self.last_error) = Some(error.to_string());
    }

    /// Counts the error of a write or a flush that the host could not carry out.
    pub fn record_write_error(&self, error: &dyn Display) {
        self.record_error(error);
        *sys::lock(&self.last_write_error) = Some(error.to_string());
    }

    /// The latest error that [`Self::record_write_error`] was given.
    pub fn last_write_error(&self) -> Option<String> {
        sys::lock(&self.last_write_error).clone()
    }

    /// What the latest error was.
    pub fn last_error(&self) -> Option<String> {
        sys::lock(&self.last_error).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_that_overlap_count_their_time_once() {
        let counters = QueueCounters::default();
        let origin = Instant::now();
        let at = |nanos| origin + Duration::from_nanos(nanos);
        for (now, due) in [(0, 0), (10, 30), (15, 20), (25, 40), (100, 105)] {
            counters.record_throttling(at(now), at(due));
        }
        assert_eq!((counters.throttled.get(), counters.throttled_ns.get()), (4, 35));
    }
}
