//! A live split virtqueue (2.7), with its doorbell and its interrupt.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use turnstile_sys::Event;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::Chain;
use super::signals::{Signals, Source};
use crate::GuestRam;
use crate::counters::QueueCounters;

/// Both rings start with their flags and their index (2.7.6, 2.7.8).
const ENTRIES_OFFSET: u64 = 4;

/// The driver broke the rules so that no request can be answered. The device then needs a reset.
#[derive(Debug, thiserror::Error)]
pub enum BrokenRing {
    /// The ring's size, alignment or indices are impossible.
    #[error("the guest broke a virtqueue: {0}")]
    Queue(#[from] virtio_queue::Error),
    /// Part of the ring is not RAM.
    #[error("the guest put a virtqueue outside its memory")]
    OutsideMemory,
    /// A chain loops, is too long, or leads to a descriptor that does not exist.
    #[error("the guest made a descriptor chain that does not end")]
    EndlessChain,
    /// See 2.7.4.2.
    #[error("the guest put a readable descriptor after a writable one")]
    ReadableAfterWritable,
    /// The driver offered a descriptor again before it came back.
    #[error("the guest has more requests in flight than its queue has descriptors")]
    Overcommitted,
    /// There is nowhere to put the answer.
    #[error("the guest made a request with no room for its status")]
    NoStatusByte,
}

/// The device's end of one queue.
pub struct Ring {
    index: u16,
    queue: Queue,
    memory: GuestRam,
    kick: Arc<Event>,
    signals: Arc<Signals>,
    counters: Arc<QueueCounters>,
    /// How many chains have been given back since the last announcement.
    unannounced: u32,
}

impl Ring {
    pub(super) fn new(
        index: u16,
        setup: QueueState,
        memory: GuestRam,
        kick: Arc<Event>,
        signals: Arc<Signals>,
        counters: Arc<QueueCounters>,
    ) -> Result<Self, BrokenRing> {
        let queue = Queue::try_from(setup)?;
        if !queue.is_valid(&*memory) {
            return Err(BrokenRing::OutsideMemory);
        }
        Ok(Self { index, queue, memory, kick, signals, counters, unannounced: 0 })
    }

    /// Which of the device's queues this is.
    pub fn index(&self) -> u16 {
        self.index
    }

    /// Its number of descriptors.
    pub fn size(&self) -> u16 {
        self.queue.size()
    }

    /// Its descriptor table, available ring and used ring, for a server in another process.
    pub fn areas(&self) -> [GuestAddress; 3] {
        [self.queue.desc_table(), self.queue.avail_ring(), self.queue.used_ring()].map(GuestAddress)
    }

    /// What the driver's doorbell raises, for such a server.
    pub fn kick_event(&self) -> &Event {
        &self.kick
    }

    /// What interrupts the driver, for such a server.
    pub fn interrupt_event(&self) -> &Event {
        self.signals.event(Source::Queue(self.index)).unwrap_or(&self.signals.unheard)
    }

    /// Does what [`Self::fail`] does, from another thread, when such a server reports a broken ring.
    pub fn alarm(&self) -> Box<dyn Fn() + Send> {
        let signals = Arc::clone(&self.signals);
        Box::new(move || signals.demand_reset())
    }

    /// This queue's counters. The ring counts notifications and interrupts itself.
    pub fn counters(&self) -> &QueueCounters {
        &self.counters
    }

    /// An empty chain, for [`Self::pop`] to fill.
    pub fn new_chain(&self) -> Chain {
        Chain::new(&self.memory)
    }

    /// Whether [`Self::pop`] has something to say. Cheap enough to spin on.
    #[inline]
    pub fn has_work(&self) -> bool {
        let available = self.queue.avail_idx(&*self.memory, Ordering::Relaxed);
        !available.is_ok_and(|index| index.0 == self.queue.next_avail())
    }

    /// Fills `chain` with the next request, and returns whether there was one.
    pub fn pop(&mut self, chain: &mut Chain) -> Result<bool, BrokenRing> {
        let Some(descriptors) = self.queue.iter(&*self.memory)?.next() else { return Ok(false) };
        if self.queue.next_avail().wrapping_sub(self.queue.next_used()) > self.queue.size() {
            return Err(BrokenRing::Overcommitted);
        }
        chain.fill(descriptors.head_index(), descriptors)?;
        Ok(true)
    }

    /// Gives `chain` back, with `written` bytes in it. A driver that polls sees it at once.
    pub fn push(&mut self, chain: &Chain, written: u32) -> Result<(), BrokenRing> {
        self.unannounced = self.unannounced.saturating_add(1);
        Ok(self.queue.add_used(&*self.memory, chain.head(), written)?)
    }

    /// Like [`Self::push`] for each of `chains`, but the driver sees all of them or none.
    pub fn push_together<'a>(
        &mut self,
        chains: impl IntoIterator<Item = (&'a Chain, u32)>,
    ) -> Result<(), BrokenRing> {
        let mut chains = chains.into_iter().peekable();
        while let Some((chain, written)) = chains.next() {
            if chains.peek().is_none() {
                // This alone moves the index that the driver reads.
                return self.push(chain, written);
            }
            let position = self.queue.next_used();
            let slot = u64::from(position % self.size());
            let address = GuestAddress(self.queue.used_ring() + ENTRIES_OFFSET + 8 * slot);
            let entry = [chain.head().into(), written].map(u32::to_le);
            self.memory.write_obj(entry, address).map_err(|_| BrokenRing::OutsideMemory)?;
            self.queue.set_next_used(position.wrapping_add(1));
            self.unannounced = self.unannounced.saturating_add(1);
        }
        Ok(())
    }

    /// Interrupts once for all that was pushed since the last call, if the driver wants it (2.7.7).
    pub fn announce(&mut self) -> Result<(), BrokenRing> {
        let pushed = std::mem::take(&mut self.unannounced);
        if pushed > 0
            && self.wants_interrupt(pushed)?
            && self.signals.event(Source::Queue(self.index)).is_some()
        {
            // First, so that the count holds all that the guest has seen.
            self.counters.interrupts.add(1);
            self.signals.raise(Source::Queue(self.index));
        }
        Ok(())
    }

    /// Asks the driver not to ring, because the device is looking anyway (2.7.10).
    pub fn silence_doorbell(&mut self) -> Result<(), BrokenRing> {
        Ok(self.queue.disable_notification(&*self.memory)?)
    }

    /// Asks the driver to ring for its next request, and returns whether one came meanwhile.
    /// If none did, it is safe to sleep on [`Self::doorbell`].
    pub fn arm_doorbell(&mut self) -> Result<bool, BrokenRing> {
        Ok(self.queue.enable_notification(&*self.memory)?)
    }

    /// Readable once the driver has rung.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.kick.fd()
    }

    /// Gives up on the queue until the driver resets the device.
    pub fn fail(&self, reason: &dyn std::fmt::Display) {
        self.counters.record_error(reason);
        self.signals.demand_reset();
    }

    /// Tells the driver that the device's configuration has changed.
    pub fn announce_config(&self) {
        self.signals.raise(Source::Config);
    }

    /// Counts the driver's rings, and makes [`Self::doorbell`] unreadable again.
    pub fn take_kicks(&self) {
        self.counters.notifications.add(self.kick.take());
    }

    /// Whether the driver asked to hear of the last `pushed` chains (2.7.7.2). virtio-queue would
    /// overlook both the flag and the chains that were pushed together.
    fn wants_interrupt(&self, pushed: u32) -> Result<bool, BrokenRing> {
        // The driver writes its wish and then reads our index. We do the reverse.
        fence(Ordering::SeqCst);
        let available = |offset| {
            let address = GuestAddress(self.queue.avail_ring() + offset);
            let word = self.memory.load(address, Ordering::Relaxed);
            word.map(u16::from_le).map_err(|_| BrokenRing::OutsideMemory)
        };
        if !self.queue.event_idx_enabled() {
            return Ok(u32::from(available(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0);
        }
        let awaited = available(ENTRIES_OFFSET + 2 * u64::from(self.size()))?;
        Ok(u32::from(self.queue.next_used().wrapping_sub(awaited).wrapping_sub(1)) < pushed)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.take_kicks();
    }
}
