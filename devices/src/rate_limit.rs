//! Token buckets on bytes and on operations.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use turnstile_sys::{self as sys, Event};

/// A token bucket: it starts full, and refills evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    size: NonZeroU64,
    refill: Duration,
    one_time_burst: u64,
}

impl Rate {
    /// A bucket of `size` tokens that takes `refill` to fill.
    pub fn new(size: NonZeroU64, refill: Duration) -> Self {
        Self { size, refill, one_time_burst: 0 }
    }

    /// `tokens` a second, of which a second's worth may be used at once.
    pub fn per_second(tokens: NonZeroU64) -> Self {
        Self::new(tokens, Duration::from_secs(1))
    }

    /// Adds `tokens` that are spent first and never come back, to let a guest boot quickly.
    #[must_use]
    pub fn one_time_burst(self, tokens: u64) -> Self {
        Self { one_time_burst: tokens, ..self }
    }
}

/// The limits on one kind of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The limit on bytes, each of which takes a token.
    pub bytes: Option<Rate>,
    /// The limit on requests, each of which takes a token.
    pub operations: Option<Rate>,
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    rate: Rate,
    /// When the bucket is full again, from the limiter's origin. More than a refill ahead is debt.
    full_at: Duration,
}

impl Bucket {
    /// Takes `tokens`, going into debt if it must, and returns when that debt is paid.
    fn take(&mut self, tokens: u64, now: Duration) -> Duration {
        let free = tokens.min(self.rate.one_time_burst);
        self.rate.one_time_burst -= free;
        let nanos = (self.rate.refill.as_nanos().saturating_mul((tokens - free).into()))
            .div_ceil(self.rate.size.get().into());
        let cost = Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
        self.full_at = self.full_at.max(now).saturating_add(cost);
        self.full_at.saturating_sub(self.rate.refill)
    }
}

/// A request's place under a rate limit.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    /// When the request may start.
    pub due: Instant,
    bytes: u64,
    /// The [`Limiter::generation`] that set the time.
    generation: u64,
}

/// Enforces [`Limits`] for any number of threads.
#[derive(Debug)]
pub struct Limiter {
    origin: Instant,
    /// Spares a device without limits the lock.
    is_limited: AtomicBool,
    /// The buckets for bytes and for operations.
    buckets: Mutex<[Option<Bucket>; 2]>,
    /// Changes only while `buckets` is locked.
    generation: AtomicU64,
    /// The wakers of the threads on which requests may be waiting.
    wakers: Mutex<Vec<Weak<Event>>>,
}

impl Limiter {
    /// Keeps a guest that piles up debt from overflowing the clock.
    const MAX_WAIT: Duration = Duration::from_secs(1 << 32);

    /// Starts with full buckets at `now`.
    pub fn new(limits: Limits, now: Instant) -> Self {
        let limiter = Self {
            origin: now,
            is_limited: false.into(),
            buckets: Mutex::default(),
            generation: 0.into(),
            wakers: Mutex::default(),
        };
        limiter.set(limits);
        limiter
    }

    /// Applies `limits` with full buckets, to the requests that wait and to those that follow.
    pub fn set(&self, limits: Limits) {
        let bucket = |rate| Bucket { rate, full_at: Duration::ZERO };
        let mut buckets = sys::lock(&self.buckets);
        *buckets = [limits.bytes, limits.operations].map(|rate| rate.map(bucket));
        self.is_limited.store(limits != Limits::default(), Ordering::Relaxed);
        self.generation.fetch_add(1, Ordering::Release);
        drop(buckets);
        for waker in sys::lock(&self.wakers).iter().filter_map(Weak::upgrade) {
            waker.raise();
        }
    }

    /// Has each change of the limits raise `waker`, whose thread must then call [`Self::renew`].
    pub fn wake_on_change(&self, waker: &Arc<Event>) {
        let mut wakers = sys::lock(&self.wakers);
        wakers.retain(|waker| waker.strong_count() > 0);
        wakers.push(Arc::downgrade(waker));
    }

    /// How often the limits have been set.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// Books one request of `bytes`, which may start `now` or later.
    /// A request larger than its bucket waits for the difference, so none waits for ever.
    pub fn reserve(&self, bytes: u64, now: Instant) -> Reservation {
        let generation = self.generation();
        if !self.is_limited.load(Ordering::Relaxed) {
            return Reservation { due: now, bytes, generation };
        }
        let mut buckets = sys::lock(&self.buckets);
        let due = self.take(&mut buckets, bytes, now);
        Reservation { due, bytes, generation: self.generation() }
    }

    /// Books a request that is still waiting anew, if the limits have changed since it was booked.
    pub fn renew(&self, reservation: &mut Reservation, now: Instant) {
        if reservation.due > now && reservation.generation != self.generation() {
            *reservation = self.reserve(reservation.bytes, now);
        }
    }

    /// Books one request only if it may start at once.
    pub fn admits(&self, bytes: u64) -> bool {
        if !self.is_limited.load(Ordering::Relaxed) {
            return true;
        }
        let mut buckets = sys::lock(&self.buckets);
        let now = Instant::now();
        let mut after = *buckets;
        let is_admitted = self.take(&mut after, bytes, now) <= now;
        if is_admitted {
            *buckets = after;
        }
        is_admitted
    }

    fn take(&self, buckets: &mut [Option<Bucket>; 2], bytes: u64, now: Instant) -> Instant {
        let mut start = now;
        for (bucket, tokens) in buckets.iter_mut().zip([bytes, 1]) {
            if let Some(bucket) = bucket {
                let paid = bucket.take(tokens, now.duration_since(self.origin));
                start = start.max(self.origin + paid.min(Self::MAX_WAIT));
            }
        }
        start
    }
}

impl Default for Limiter {
    fn default() -> Self {
        Self::new(Limits::default(), Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn per_second(tokens: u64) -> Rate {
        Rate::per_second(NonZeroU64::new(tokens).unwrap())
    }

    /// Books `(millisecond, bytes)` in turn, and gives the millisecond at which each may start.
    fn starts<const N: usize>(limits: Limits, requests: [(u64, u64); N]) -> [u128; N] {
        let origin = Instant::now();
        let limiter = Limiter::new(limits, origin);
        requests.map(|(at, bytes)| {
            (limiter.reserve(bytes, origin + Duration::from_millis(at)).due - origin).as_millis()
        })
    }

    #[test]
    fn what_is_turned_away_leaves_no_debt_and_limits_can_be_lifted() {
        let hourly = Rate::new(NonZeroU64::new(10).unwrap(), Duration::from_hours(1));
        let limiter =
            Limiter::new(Limits { bytes: Some(hourly), operations: None }, Instant::now());
        assert_eq!([6, 6, 4, 1].map(|bytes| limiter.admits(bytes)), [true, false, true, false]);
        limiter.set(Limits::default());
        assert!(limiter.admits(1000));
    }

    #[test]
    fn a_change_wakes_those_who_wait_and_charges_each_of_them_once() {
        let now = Instant::now();
        let operations = |count| Limits { operations: Some(per_second(count)), bytes: None };
        let limiter = Limiter::new(operations(1), now);
        let waker = Arc::new(Event::new().unwrap());
        limiter.wake_on_change(&waker);
        let mut reservations = [0; 4].map(|bytes| limiter.reserve(bytes, now));
        limiter.set(operations(2));
        assert_eq!(waker.take(), 1);
        for _ in 0..2 {
            for reservation in &mut reservations {
                limiter.renew(reservation, now);
            }
            assert_eq!(reservations.map(|it| (it.due - now).as_millis()), [0, 0, 0, 500]);
        }
    }

    #[test]
    fn a_full_bucket_is_spent_at_once_and_then_sets_the_pace() {
        let limits = Limits { operations: Some(per_second(2)), bytes: None };
        assert_eq!(starts(limits, [(0, 9); 5]), [0, 0, 500, 1000, 1500]);
    }

    #[test]
    fn idle_time_saves_no_more_than_one_bucket() {
        let limits = Limits { operations: Some(per_second(2)), bytes: None };
        assert_eq!(starts(limits, [(9000, 0); 3]), [9000, 9000, 9500]);
    }

    #[test]
    fn the_stricter_bucket_decides_and_an_oversized_request_still_passes() {
        let limits = Limits { operations: Some(per_second(100)), bytes: Some(per_second(1000)) };
        assert_eq!(starts(limits, [(0, 3000), (0, 500)]), [2000, 2500]);
    }

    #[test]
    fn a_burst_is_given_once() {
        let limits =
            Limits { bytes: Some(per_second(1000).one_time_burst(5000)), operations: None };
        assert_eq!(starts(limits, [(0, 6000), (60_000, 6000)]), [0, 65_000]);
    }

    #[test]
    fn no_debt_overflows_the_clock() {
        let limits = Limits { bytes: Some(per_second(1)), operations: None };
        assert!(starts(limits, [(0, u64::MAX); 3]).iter().all(|start| *start > 1 << 40));
    }
}
