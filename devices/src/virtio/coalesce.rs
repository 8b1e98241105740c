//! Coalesces the interrupts of a busy transmit queue, as a NIC does.
//!
//! Such an interrupt only tells the driver that it may free its buffers. Linux's network driver
//! does that anyway whenever it sends or receives, and then needs no interrupt. But a driver may
//! also be unable to send until it has one. So interrupts wait only while packets keep coming, and
//! each wait that runs out makes the queue slower to try again. Packets themselves never wait.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::{BrokenRing, Chain, Ring};

/// An interrupt is due once the queue has been idle for this long, and comes within twice as long.
const IDLE: Duration = Duration::from_micros(500);

/// The most packets that share an interrupt. A socket's send buffer holds several times as many.
const MAX_PACKETS: usize = 32;

/// The range of how many batches must follow each other closely before interrupts wait.
const MIN_STREAK: u32 = 16;
const MAX_STREAK: u32 = 4096;

/// So many batches in a row must wait without harm before earlier harm is forgotten.
const BATCHES_TO_RECOVER: u32 = 256;

/// Gives a transmit queue's chains back, and interrupts for them.
pub(super) struct Coalescer {
    /// The most bytes that share an interrupt.
    max_bytes: usize,
    /// What the driver has not been interrupted for.
    pending_packets: usize,
    pending_bytes: usize,
    pacing: Pacing,
}

impl Coalescer {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            pending_packets: 0,
            pending_bytes: 0,
            pacing: Pacing::new(Instant::now()),
        }
    }

    /// Gives back the `chains` of a batch of `bytes`. The thread must call this after every
    /// wake-up, if need be with no chains.
    pub(super) fn complete<'a>(
        &mut self,
        ring: &mut Ring,
        chains: impl ExactSizeIterator<Item = &'a Chain>,
        bytes: usize,
        now: Instant,
    ) -> Result<(), BrokenRing> {
        if let Some(window) = self.deadline() {
            if !ring.owes_interrupt() {
                self.clear();
            } else if now >= *window.start() {
                // A driver that has sent more was not held up.
                if chains.len() == 0 {
                    self.pacing.on_timeout();
                }
                self.flush(ring);
            }
        }
        if chains.len() == 0 {
            return Ok(());
        }
        let is_busy = self.pacing.on_batch(chains.len(), now);
        self.pending_packets += chains.len();
        self.pending_bytes += bytes;
        ring.push_together(chains.map(|chain| (chain, 0)))?;
        // A small ring must not fill up with chains that the driver has not heard of.
        let max_packets = MAX_PACKETS.min(usize::from(ring.size() / 8));
        if !is_busy || self.pending_packets >= max_packets || self.pending_bytes >= self.max_bytes {
            self.flush(ring);
        } else if !ring.owes_interrupt() {
            self.clear();
        }
        Ok(())
    }

    /// When the thread must wake, if an interrupt is waiting.
    pub(super) fn deadline(&self) -> Option<RangeInclusive<Instant>> {
        let due = self.pacing.last_batch + IDLE;
        if self.pending_packets > 0 { Some(due..=due + IDLE) } else { None }
    }

    /// Raises the interrupt that is waiting, if the driver still wants it.
    pub(super) fn flush(&mut self, ring: &mut Ring) {
        self.clear();
        ring.announce();
    }

    fn clear(&mut self) {
        self.pending_packets = 0;
        self.pending_bytes = 0;
    }
}

/// Judges from the times of a queue's batches whether its interrupts may wait.
struct Pacing {
    last_batch: Instant,
    /// How many batches have followed each other closely.
    streak: u32,
    required_streak: u32,
}

impl Pacing {
    fn new(now: Instant) -> Self {
        Self { last_batch: now, streak: 0, required_streak: MIN_STREAK }
    }

    /// Counts a batch of `packets`, and returns whether its interrupt may wait.
    fn on_batch(&mut self, packets: usize, now: Instant) -> bool {
        // On a shared core, the packets of a steady stream are seen late and together.
        let is_close = now < self.last_batch + IDLE * packets.try_into().unwrap_or(u32::MAX);
        // One gap does not end a long streak: the host may have run something else.
        self.streak = if is_close { MAX_STREAK.min(self.streak) + 1 } else { self.streak / 2 };
        self.last_batch = now;
        if self.streak >= MAX_STREAK.min(self.required_streak + BATCHES_TO_RECOVER) {
            self.required_streak = MIN_STREAK;
        }
        self.streak >= self.required_streak
    }

    /// An interrupt has waited until it was due, and the driver may have waited for it.
    fn on_timeout(&mut self) {
        self.streak = 0;
        self.required_streak = (4 * self.required_streak).min(MAX_STREAK - BATCHES_TO_RECOVER);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use turnstile_sys::Event;
    use virtio_queue::QueueState;
    use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

    use super::*;
    use crate::GuestRam;
    use crate::virtio::BackendEvents;

    const QUICK: Duration = Duration::from_micros(20);

    const MAX_BYTES: usize = 10_000;

    /// A queue that has been busy, with a clock that only the test moves.
    struct Sender {
        coalescer: Coalescer,
        ring: Ring,
        memory: GuestRam,
        sent: u16,
        now: Instant,
    }

    impl Sender {
        fn new() -> Self {
            let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x3000)]).unwrap();
            let memory = GuestRam::new(memory, Vec::new(), Vec::new());
            let setup = QueueState {
                max_size: 256,
                size: 256,
                event_idx_enabled: true,
                avail_ring: 0x1000,
                used_ring: 0x2000,
                ..QueueState::default()
            };
            let [kick, call] = [(); 2].map(|()| Arc::new(Event::new().unwrap()));
            let events = BackendEvents { kick, call: Some(call), error: None };
            let ring = Ring::for_backend(1, setup, memory.clone(), events).unwrap();
            let mut coalescer = Coalescer::new(MAX_BYTES);
            coalescer.pacing.streak = MIN_STREAK;
            Self { now: coalescer.pacing.last_batch, coalescer, ring, memory, sent: 0 }
        }

        /// Takes all used chains, and asks to hear of the next.
        fn reclaim(&self) {
            self.memory.write_obj(self.sent, GuestAddress(0x1000 + 4 + 2 * 256)).unwrap();
        }

        /// Completes `packets` of `len` bytes after `gap`, and returns whether that interrupts.
        fn complete(&mut self, gap: Duration, packets: u16, len: usize) -> bool {
            let before = self.ring.counters().interrupts.get();
            let chain = self.ring.new_chain();
            self.now += gap;
            self.sent += packets;
            let chains = std::iter::repeat_n(&chain, packets.into());
            self.coalescer.complete(&mut self.ring, chains, len, self.now).unwrap();
            self.ring.counters().interrupts.get() > before
        }
    }

    #[test]
    fn a_driver_that_reclaims_its_chains_by_itself_is_never_interrupted() {
        let mut sender = Sender::new();
        for _ in 0..1000 {
            assert!(!sender.complete(QUICK, 1, MAX_BYTES / 2));
            sender.reclaim();
        }
        assert!(!sender.complete(IDLE, 0, 0));
        assert_eq!(sender.coalescer.deadline(), None);
    }

    #[test]
    fn another_is_interrupted_after_so_many_packets_or_bytes_or_when_it_goes_quiet() {
        let mut sender = Sender::new();
        for (len, packets) in [(1, MAX_PACKETS), (MAX_BYTES / 4, 4)] {
            assert_eq!((1..1000).find(|_| sender.complete(QUICK, 1, len)), Some(packets));
            sender.reclaim();
        }
        assert!(!sender.complete(QUICK, 1, 1));
        assert_eq!(sender.coalescer.deadline(), Some(sender.now + IDLE..=sender.now + 2 * IDLE));
        assert!(!sender.complete(IDLE / 2, 0, 0));
        assert!(sender.complete(IDLE / 2, 0, 0));
        sender.reclaim();
        assert!(sender.complete(QUICK, 1, 1));
    }

    /// How many of `batches`, `gap` apart, have their interrupt wait.
    fn delayed(pacing: &mut Pacing, batches: u32, gap: Duration) -> usize {
        (0..batches).filter(|_| pacing.on_batch(1, pacing.last_batch + gap)).count()
    }

    #[test]
    fn only_a_busy_queue_has_its_interrupts_wait() {
        let mut pacing = Pacing::new(Instant::now());
        assert_eq!(delayed(&mut pacing, 1000, IDLE), 0);
        assert!(delayed(&mut pacing, 10_000, QUICK) > 9_900);
        assert!(
            pacing.on_batch(4, pacing.last_batch + 3 * IDLE) && pacing.streak > MAX_STREAK / 2 + 1
        );
        assert!(delayed(&mut pacing, 1000, IDLE) < 10);
    }

    #[test]
    fn a_driver_that_waits_for_each_interrupt_is_seldom_delayed_and_another_is_served_again() {
        let mut pacing = Pacing::new(Instant::now());
        let mut timeouts = 0;
        for _ in 0..100_000 {
            if delayed(&mut pacing, 1, QUICK) == 1 {
                pacing.on_timeout();
                timeouts += 1;
            }
        }
        assert!(timeouts < 32, "{timeouts}");
        delayed(&mut pacing, MAX_STREAK, QUICK);
        assert_eq!(pacing.required_streak, MIN_STREAK);
    }
}
