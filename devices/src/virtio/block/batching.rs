//! Decides for how many requests a guest rings the doorbell, when its vCPU serves the queue.
//!
//! A guest whose requests are answered at once never shows that it had more to send. So now and
//! then the queue asks for a doorbell only after twice as many requests (2.7.10), and keeps that
//! size if they come. A deadline bounds the wait of a batch that does not fill, and the size then
//! falls to what the guest had sent.

use std::time::{Duration, Instant};

/// Beyond this size a batch saves next to nothing.
const MAX_SIZE: u16 = 32;

/// A batch is only as large as the guest's pace fills in this time.
const MAX_FILL_TIME: Duration = Duration::from_micros(250);

/// A batch may take twice its time, and this much more for an interrupt of the guest's own.
const SLACK: Duration = Duration::from_micros(50);

/// The doorbells between two tries of a larger size. A guest that waits for each request has one
/// in 509 delayed: a prime, so that tries do not keep meeting the same place in a burst.
const PROBE_INTERVAL: u32 = 508;

/// After so many full batches, one that is late does not change the size.
const HITS_TO_FORGIVE: u32 = 16;

/// The next doorbell is due after `requests`, and the queue must look at `deadline` without one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Batch {
    pub(super) requests: u16,
    pub(super) deadline: Instant,
}

pub(super) struct Batching {
    /// How many requests the guest sends before it waits, as far as is known.
    size: u16,
    awaited: Option<Batch>,
    /// The size of the batch to wait for once a late one has been served.
    after_miss: u16,
    is_second_try: bool,
    hits: u32,
    doorbells_until_probe: u32,
    /// The guest's time for each request.
    pace: Duration,
    /// How many requests the last doorbell brought, and when the last request was answered.
    last_count: u16,
    last_answered: Instant,
}

impl Batching {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            size: 1,
            awaited: None,
            after_miss: 1,
            is_second_try: false,
            hits: 0,
            doorbells_until_probe: 0,
            pace: Duration::ZERO,
            last_count: 0,
            last_answered: now,
        }
    }

    /// Learns from a doorbell at `rung` that brought `count` requests, which are answered `now`.
    /// Returns the batch to wait for, or `None` if the next request is to be served at once.
    pub(super) fn plan(&mut self, count: u16, rung: Instant, now: Instant) -> Option<Batch> {
        self.pace = (rung - self.last_answered) / count.max(1).into();
        self.last_count = count;
        self.is_second_try = false;
        if let Some(batch) = self.awaited.take()
            && count >= batch.requests
        {
            self.hits = self.hits.saturating_add(1);
            if batch.requests > self.size {
                self.size = batch.requests;
                self.doorbells_until_probe = 0;
            }
        }

        let mut requests = self.size;
        if self.doorbells_until_probe == 0 {
            self.doorbells_until_probe = PROBE_INTERVAL;
            requests = self.size.max(count).saturating_mul(2).min(MAX_SIZE);
        }
        self.doorbells_until_probe -= 1;
        let guest_batches_as_many = self.size == 1 && requests <= count;
        self.wait_for(if guest_batches_as_many { 1 } else { requests }, now)
    }

    /// Stops waiting for a batch, of which `count` requests have come by `now`.
    pub(super) fn give_up(&mut self, count: u16, now: Instant) {
        let Some(batch) = self.awaited.take() else { return };
        // A guest that has sent nothing is idle, or has lost its core, and that tells no size.
        if now < batch.deadline || count == 0 || count >= batch.requests {
            return;
        }
        if batch.requests <= self.size {
            if std::mem::take(&mut self.hits) < HITS_TO_FORGIVE {
                self.size = count;
            }
        } else if std::mem::take(&mut self.is_second_try) {
            self.size = count;
        } else if count != self.last_count {
            // The guest may have been in the middle of a burst. The next count is of a whole one.
            self.is_second_try = true;
            self.after_miss = batch.requests;
            return;
        }
        self.after_miss = self.size;
    }

    /// Returns the batch to wait for, once the queue's thread has answered what there was.
    pub(super) fn resume(&mut self, now: Instant) -> Option<Batch> {
        let requests = std::mem::replace(&mut self.after_miss, 1);
        self.wait_for(requests, now)
    }

    fn wait_for(&mut self, mut requests: u16, now: Instant) -> Option<Batch> {
        self.last_answered = now;
        if requests > 1 {
            let in_time = MAX_FILL_TIME.as_nanos() / self.pace.as_nanos().max(1);
            requests = requests.min(in_time.try_into().unwrap_or(u16::MAX));
        }
        if requests > 1 {
            let deadline = now + self.pace * 2 * requests.into() + SLACK;
            self.awaited = Some(Batch { requests, deadline });
        }
        self.awaited
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_micros(5);

    /// A guest that sends `group` requests at a time, and waits once `depth` are in flight.
    struct Guest {
        /// Whether it also waits after each `depth` requests, answered or not.
        sends_bursts: bool,
        batching: Batching,
        now: Instant,
        awaited: Option<Batch>,
    }

    #[derive(Debug, Default)]
    struct Tally {
        doorbells: u32,
        timers: u32,
        misses: u32,
    }

    impl Guest {
        fn new() -> Self {
            let now = Instant::now();
            Self { sends_bursts: false, batching: Batching::new(now), now, awaited: None }
        }

        fn send(&mut self, total: u16, depth: u16, group: u16, pace: Duration) -> Tally {
            let mut tally = Tally::default();
            let mut sent = 0;
            while sent < total {
                let wanted = self.awaited.map_or(1, |batch| batch.requests);
                let room = if self.sends_bursts { depth - sent % depth } else { depth };
                let count = wanted.next_multiple_of(group).min(room);
                sent += count;
                match self.awaited.take() {
                    Some(batch) if count < wanted => {
                        assert!(batch.deadline - self.now <= 2 * MAX_FILL_TIME + SLACK);
                        self.now = batch.deadline;
                        self.batching.give_up(count, self.now);
                        self.awaited = self.batching.resume(self.now);
                        tally.misses += 1;
                    }
                    _ => {
                        self.now += pace * count.into();
                        self.awaited = self.batching.plan(count, self.now, self.now);
                        tally.doorbells += 1;
                        tally.timers += u32::from(self.awaited.is_some());
                    }
                }
            }
            tally
        }
    }

    #[test]
    fn a_guest_rings_about_once_for_all_that_it_has_in_flight() {
        for depth in [2, 3, 4, 7, 12, 32] {
            for sends_bursts in [false, true] {
                let mut guest = Guest { sends_bursts, ..Guest::new() };
                guest.send(depth * 1100, depth, 1, QUICK);
                let tally = guest.send(depth * 1000, depth, 1, QUICK);
                assert!(tally.doorbells <= 1000 && tally.misses <= 4, "{depth}: {tally:?}");
            }
        }
    }

    #[test]
    fn a_guest_that_waits_for_each_request_is_seldom_delayed_also_after_a_deep_queue() {
        let mut guest = Guest::new();
        guest.send(5000, 32, 1, QUICK);
        let tally = guest.send(10_000, 1, 1, QUICK);
        assert!(tally.misses <= 10_000 / PROBE_INTERVAL + 4, "{tally:?}");
    }

    #[test]
    fn a_slow_guest_is_never_delayed() {
        assert_eq!(Guest::new().send(10_000, 32, 1, MAX_FILL_TIME).timers, 0);
    }

    #[test]
    fn a_guest_that_batches_by_itself_needs_no_timer() {
        let tally = Guest::new().send(10_000, 4, 4, QUICK);
        assert!(tally.timers * 400 < tally.doorbells, "{tally:?}");
    }
}
