//! The requests of one queue that wait for a lock.
//!
//! They hold no thread. The host's kernel has no event for a lock that comes free, so they are tried
//! again: at once if this guest has freed one, and otherwise at growing intervals.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Chain;
use crate::fuse::{BlockedRequest, Handler};

const FIRST_INTERVAL: Duration = Duration::from_micros(500);
const MAX_INTERVAL: Duration = Duration::from_millis(16);

/// A request's head, and the length of its reply.
type Done = (u16, u32);

pub(super) struct Waiting {
    /// Oldest first, so that the guest's own processes get a lock in turn.
    requests: VecDeque<(Chain, BlockedRequest)>,
    capacity: usize,
    interval: Duration,
    next_try: Instant,
    lock_changes_seen: u64,
}

impl Waiting {
    /// Half the queue stays free, since the request that frees a lock must still get through.
    pub fn new(queue_size: u16) -> Self {
        Self {
            requests: VecDeque::new(),
            capacity: usize::from(queue_size / 2),
            interval: FIRST_INTERVAL,
            next_try: Instant::now(),
            lock_changes_seen: 0,
        }
    }

    /// Refuses the request if there is no room for it.
    pub fn add(
        &mut self,
        handler: &Handler,
        chain: Chain,
        request: BlockedRequest,
    ) -> Option<Done> {
        if self.requests.len() >= self.capacity {
            return Some((chain.head, handler.refuse(&chain, request)));
        }
        self.requests.push_back((chain, request));
        self.interval = FIRST_INTERVAL;
        self.next_try = Instant::now() + FIRST_INTERVAL;
        None
    }

    /// How long the queue's thread may sleep.
    pub fn timeout(&self) -> Option<Duration> {
        if self.requests.is_empty() {
            return None;
        }
        Some(self.next_try.saturating_duration_since(Instant::now()))
    }

    /// Tries every request again if that is due, and returns those that have been answered.
    pub fn retry(&mut self, handler: &Handler) -> Vec<Done> {
        let mut done = Vec::new();
        let Some(timeout) = self.timeout() else { return done };
        let lock_changes = handler.lock_changes();
        if !timeout.is_zero() && lock_changes == self.lock_changes_seen {
            return done;
        }
        self.lock_changes_seen = lock_changes;
        self.requests.retain(|(chain, request)| {
            let Some(written) = handler.retry(chain, request) else { return true };
            done.push((chain.head, written));
            false
        });
        self.interval = (self.interval * 2).min(MAX_INTERVAL);
        self.next_try = Instant::now() + self.interval;
        done
    }

    /// Refuses the oldest request, for a queue that stops.
    pub fn refuse_one(&mut self, handler: &Handler) -> Option<Done> {
        let (chain, request) = self.requests.pop_front()?;
        Some((chain.head, handler.refuse(&chain, request)))
    }
}
