//! A live split virtqueue (2.7), with its doorbell and its interrupt.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use turnstile_sys::Event;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::chain::Chain;
use super::error::BrokenRing;
use super::signals::{Signals, Source};
use crate::GuestRam;
use crate::counters::QueueCounters;
use crate::notifier::Notifier;

/// Both rings start with their flags and their index (2.7.6, 2.7.8).
const ENTRIES_OFFSET: u64 = 4;

/// The events that a vhost-user frontend gives its server for one queue.
pub struct BackendEvents {
    /// The driver's doorbell.
    pub kick: Arc<Event>,
    /// Interrupts the driver.
    pub call: Option<Arc<Event>>,
    /// Tells the frontend that the ring is broken.
    pub error: Option<Arc<Event>>,
}

/// The device's end of one queue.
pub struct Ring {
    index: u16,
    queue: Queue,
    memory: GuestRam,
    notifier: Arc<Notifier>,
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
        notifier: Arc<Notifier>,
        signals: Arc<Signals>,
        counters: Arc<QueueCounters>,
    ) -> Result<Self, BrokenRing> {
        let queue = Queue::try_from(setup)?;
        if !queue.is_valid(&*memory) {
            return Err(BrokenRing::OutsideMemory);
        }
        Ok(Self { index, queue, memory, notifier, signals, counters, unannounced: 0 })
    }

    /// The ring of a vhost-user server. It goes on from `setup`'s next available index, and from
    /// the used index in the guest's memory.
    pub fn for_backend(
        index: u16,
        setup: QueueState,
        memory: GuestRam,
        events: BackendEvents,
    ) -> Result<Self, BrokenRing> {
        let signals = Arc::new(Signals::for_backend(events.call, events.error));
        let notifier = Notifier::new(events.kick, None);
        let mut ring = Self::new(index, setup, memory, notifier, signals, Arc::default())?;
        ring.queue.set_next_used(ring.used_index()?);
        Ok(ring)
    }

    /// Which of the device's queues this is.
    pub fn index(&self) -> u16 {
        self.index
    }

    /// The number of descriptors.
    pub fn size(&self) -> u16 {
        self.queue.size()
    }

    /// The position in the available ring of the next request.
    pub fn next_available(&self) -> u16 {
        self.queue.next_avail()
    }

    /// How many chains have been taken and not given back.
    pub fn in_flight(&self) -> u16 {
        self.queue.next_avail().wrapping_sub(self.queue.next_used())
    }

    /// The descriptor table, available ring and used ring, for a server in another process.
    pub(super) fn areas(&self) -> [GuestAddress; 3] {
        [self.queue.desc_table(), self.queue.avail_ring(), self.queue.used_ring()].map(GuestAddress)
    }

    /// The event that the driver's doorbell raises, for a server in another process.
    pub(super) fn kick_event(&self) -> &Event {
        self.notifier.event()
    }

    /// Where the driver's notifications go.
    pub(super) fn notifier(&self) -> &Arc<Notifier> {
        &self.notifier
    }

    /// Logs an event of this queue that the guest can cause.
    pub(super) fn log(&self, message: std::fmt::Arguments<'_>) {
        self.signals.log(format_args!("queue {}: {message}", self.index));
    }

    /// The event that interrupts the driver, if the driver has set one up.
    pub(super) fn interrupt_event(&self) -> Option<&Event> {
        self.signals.event(Source::Queue(self.index))
    }

    /// The device's signals, through which any thread can log, or report a broken ring.
    pub(super) fn signals(&self) -> &Arc<Signals> {
        &self.signals
    }

    /// Moves to where a server in another process says that it has stopped.
    pub(super) fn skip_to(&mut self, next_available: u16) -> Result<(), BrokenRing> {
        self.queue.set_next_avail(next_available);
        self.queue.set_next_used(self.used_index()?);
        // The C virtiofsd reads its position before it stops its thread, which may answer more.
        if self.in_flight() > self.size() {
            self.queue.set_next_avail(self.queue.next_used());
        }
        Ok(())
    }

    /// This queue's counters. The ring counts notifications and interrupts itself.
    pub fn counters(&self) -> &QueueCounters {
        &self.counters
    }

    /// An empty chain, for [`Self::pop`] to fill.
    pub fn new_chain(&self) -> Chain {
        Chain::new(&self.memory)
    }

    /// Whether [`Self::pop`] would return a request or an error. Cheap enough to spin on.
    #[inline]
    pub fn has_work(&self) -> bool {
        let available = self.queue.avail_idx(&*self.memory, Ordering::Relaxed);
        !available.is_ok_and(|index| index.0 == self.queue.next_avail())
    }

    /// How many requests wait to be taken.
    pub fn available(&self) -> Result<u16, BrokenRing> {
        let index = self.queue.avail_idx(&*self.memory, Ordering::Relaxed)?;
        Ok(index.0.wrapping_sub(self.queue.next_avail()))
    }

    /// Fills `chain` with the next request, and returns whether there was one.
    pub fn pop(&mut self, chain: &mut Chain) -> Result<bool, BrokenRing> {
        let Some(descriptors) = self.queue.iter(&*self.memory)?.next() else { return Ok(false) };
        if self.in_flight() > self.size() {
            return Err(BrokenRing::Overcommitted);
        }
        chain.fill(descriptors.head_index(), descriptors)?;
        Ok(true)
    }

    /// Undoes the [`Self::pop`] of an unused `chain`. Several go back from the newest to the
    /// oldest. A chain behind which another has been answered can only be given back empty.
    pub fn put_back(&mut self, chain: &Chain) -> Result<(), BrokenRing> {
        let position = self.queue.next_avail().wrapping_sub(1);
        let slot = u64::from(position % self.size());
        if self.load_available(ENTRIES_OFFSET + 2 * slot)? != chain.head() {
            return self.push(chain, 0);
        }
        self.queue.set_next_avail(position);
        Ok(())
    }

    /// Gives `chain` back, with `written` bytes in it. A driver that polls sees it at once.
    pub fn push(&mut self, chain: &Chain, written: u32) -> Result<(), BrokenRing> {
        self.unannounced = self.unannounced.saturating_add(1);
        Ok(self.queue.add_used(&*self.memory, chain.head(), written)?)
    }

    /// Pushes each of `chains`, in such a way that the driver sees all of them or none.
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
        if pushed > 0 && self.wants_interrupt(pushed)? && self.interrupt_event().is_some() {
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

    /// Whether the driver has accepted `VIRTIO_F_EVENT_IDX`.
    pub fn has_event_index(&self) -> bool {
        self.queue.event_idx_enabled()
    }

    /// Asks the driver to ring once `requests` are available, and returns whether as many are.
    /// Without [`Self::has_event_index`] it rings for each.
    pub fn arm_doorbell_after(&mut self, requests: u16) -> Result<bool, BrokenRing> {
        if requests <= 1 || !self.has_event_index() {
            return self.arm_doorbell();
        }
        let last = self.queue.next_avail().wrapping_add(requests - 1);
        let address = self.queue.used_ring() + ENTRIES_OFFSET + 8 * u64::from(self.size());
        let stored = self.memory.store(last.to_le(), GuestAddress(address), Ordering::Relaxed);
        stored.map_err(|_| BrokenRing::OutsideMemory)?;
        // The driver writes its index and then reads our event index. We do the reverse.
        fence(Ordering::SeqCst);
        Ok(self.available()? >= requests)
    }

    /// Readable once the driver has rung.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.notifier.event().fd()
    }

    /// Gives up on the queue until the driver resets the device.
    pub fn fail(&self, reason: &dyn std::fmt::Display) {
        self.counters.record_error(reason);
        self.signals.demand_reset(format_args!("queue {}: {reason}", self.index));
    }

    /// Counts the driver's notifications, and makes [`Self::doorbell`] unreadable again.
    pub fn take_kicks(&self) {
        self.counters.notifications.add(self.notifier.event().take());
    }

    /// Whether the driver asked to hear of the last `pushed` chains (2.7.7.2). virtio-queue would
    /// overlook both the flag and the chains that were pushed together.
    fn wants_interrupt(&self, pushed: u32) -> Result<bool, BrokenRing> {
        // The driver writes its event index or flag and then reads our index. We do the reverse.
        fence(Ordering::SeqCst);
        if !self.queue.event_idx_enabled() {
            return Ok(u32::from(self.load_available(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0);
        }
        let awaited = self.load_available(ENTRIES_OFFSET + 2 * u64::from(self.size()))?;
        Ok(u32::from(self.queue.next_used().wrapping_sub(awaited).wrapping_sub(1)) < pushed)
    }

    fn load_available(&self, offset: u64) -> Result<u16, BrokenRing> {
        let address = GuestAddress(self.queue.avail_ring() + offset);
        let word = self.memory.load(address, Ordering::Relaxed);
        word.map(u16::from_le).map_err(|_| BrokenRing::OutsideMemory)
    }

    fn used_index(&self) -> Result<u16, BrokenRing> {
        Ok(self.queue.used_idx(&*self.memory, Ordering::Acquire)?.0)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.take_kicks();
    }
}
