//! The requests of one queue that wait for a lock.
//!
//! A waiting request holds no thread, and outlasts a stop of its queue. The host's kernel has no
//! event for a lock that comes free, so the request is tried again: at once if this guest has freed
//! a lock, and otherwise at growing intervals.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use turnstile_devices::virtio::{BrokenRing, Chain, Ring};

use crate::fuse::{BlockedRequest, Handler};
use crate::state::Wait;

const FIRST_INTERVAL: Duration = Duration::from_micros(500);
const MAX_INTERVAL: Duration = Duration::from_millis(16);

#[derive(Default)]
pub(super) struct Waiting {
    /// Oldest first, so that the guest's own processes get a lock in turn.
    requests: VecDeque<(Chain, BlockedRequest)>,
    /// The requests that waited in a saved session, until the queue starts and serves them anew.
    pub restored: Vec<Wait>,
    interval: Duration,
    /// There is a next try for as long as a request waits.
    next_try: Option<Instant>,
    lock_changes_seen: u64,
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.requests.len() + self.restored.len()
    }

    /// The requests as a saved session has them. `queue` is this queue's index.
    pub fn saved(&self, queue: u16) -> impl Iterator<Item = Wait> {
        let waits = self.requests.iter().map(move |(chain, request)| Wait {
            queue,
            head: chain.head(),
            is_interrupted: request.is_interrupted(),
        });
        waits.chain(self.restored.iter().copied())
    }

    /// Marks the room for the replies in the dirty log again, since they are still to be written.
    pub fn mark_dirty(&self, ring: &Ring) {
        let mut copy = ring.new_chain();
        for (chain, _) in &self.requests {
            // A driver that has broken the chain meanwhile harms only its own snapshot.
            let _ = ring.take_again(chain.head(), &mut copy);
        }
    }

    /// Interrupts the request that starts at the descriptor `head`, if it has just been added.
    pub fn interrupt_latest(&self, head: u16) {
        if let Some((chain, request)) = self.requests.back()
            && chain.head() == head
        {
            request.interrupt();
        }
    }

    pub fn add(&mut self, chain: Chain, request: BlockedRequest) {
        self.requests.push_back((chain, request));
        self.try_again_in(FIRST_INTERVAL);
    }

    /// How long the queue's thread may sleep.
    pub fn timeout(&self) -> Option<Duration> {
        Some(self.next_try?.saturating_duration_since(Instant::now()))
    }

    /// Tries every request again if that is due, and gives those that are answered back to `ring`.
    pub fn retry(&mut self, handler: &Handler, ring: &mut Ring) -> Result<(), BrokenRing> {
        let Some(timeout) = self.timeout() else { return Ok(()) };
        let lock_changes = handler.lock_changes();
        if !timeout.is_zero() && lock_changes == self.lock_changes_seen {
            return Ok(());
        }
        self.lock_changes_seen = lock_changes;
        for (chain, request) in std::mem::take(&mut self.requests) {
            match handler.retry(&chain, &request) {
                Some(written) => ring.push(&chain, written)?,
                None => self.requests.push_back((chain, request)),
            }
        }
        self.try_again_in(MAX_INTERVAL.min(2 * self.interval));
        Ok(())
    }

    fn try_again_in(&mut self, interval: Duration) {
        self.interval = interval;
        self.next_try =
            if self.requests.is_empty() { None } else { Some(Instant::now() + interval) };
    }
}
