//! A live split virtqueue (2.7), with its doorbell and its interrupt.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use turnstile_sys::Event;
use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use virtio_queue::QueueState;
use vm_memory::GuestAddress;

use super::chain::Chain;
use super::error::BrokenRing;
use super::signals::{Signals, Source};
use super::split::SplitQueue;
use crate::GuestRam;
use crate::counters::QueueCounters;
use crate::notifier::Notifier;

#[expect(clippy::cast_possible_truncation, reason = "the flag is bit 0")]
const NO_NOTIFY: u16 = VRING_USED_F_NO_NOTIFY as u16;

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
    queue: SplitQueue,
    /// The positions of the next chain to take, and of the next to give back.
    next_available: u16,
    next_used: u16,
    has_event_index: bool,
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
        Ok(Self {
            index,
            queue: SplitQueue::new(setup, memory)?,
            next_available: setup.next_avail,
            next_used: setup.next_used,
            has_event_index: setup.event_idx_enabled,
            notifier,
            signals,
            counters,
            unannounced: 0,
        })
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
        ring.next_used = ring.queue.used_index();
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
        self.next_available
    }

    /// How many chains have been taken and not given back.
    pub fn in_flight(&self) -> u16 {
        self.next_available.wrapping_sub(self.next_used)
    }

    /// The position in the used ring of the next answer.
    pub(super) fn next_used(&self) -> u16 {
        self.next_used
    }

    /// Adds the used ring to the dirty log, once it will be written no more for now.
    pub(super) fn mark_dirty(&self) {
        self.queue.mark_dirty();
    }

    /// The descriptor table, available ring and used ring, for a server in another process.
    pub(super) fn areas(&self) -> [GuestAddress; 3] {
        self.queue.addresses()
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
    pub(super) fn skip_to(&mut self, next_available: u16) {
        self.next_available = next_available;
        self.next_used = self.queue.used_index();
        // The C virtiofsd reads its position before it stops its thread, which may answer more.
        if self.in_flight() > self.size() {
            self.next_available = self.next_used;
        }
    }

    /// This queue's counters. The ring counts notifications and interrupts itself.
    pub fn counters(&self) -> &QueueCounters {
        &self.counters
    }

    /// The memory in which the ring lies.
    pub(super) fn memory(&self) -> &GuestRam {
        self.queue.memory()
    }

    /// An empty chain, for [`Self::pop`] to fill.
    pub fn new_chain(&self) -> Chain {
        Chain::new(self.queue.memory())
    }

    /// Whether [`Self::pop`] would return a request or an error. Cheap enough to spin on.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.available() != 0
    }

    /// How many requests wait to be taken, if the driver is to be believed.
    #[inline]
    pub fn available(&self) -> u16 {
        self.queue.available_index().wrapping_sub(self.next_available)
    }

    /// Fills `chain` with the next request, and returns whether there was one.
    pub fn pop(&mut self, chain: &mut Chain) -> Result<bool, BrokenRing> {
        let available = self.available();
        if available == 0 {
            return Ok(false);
        }
        if available > self.size() || self.in_flight() >= self.size() {
            return Err(BrokenRing::Overcommitted);
        }
        let head = self.queue.available_head(self.next_available);
        self.next_available = self.next_available.wrapping_add(1);
        chain.fill(head, self.queue.chain(head))?;
        Ok(true)
    }

    /// Fills `chain` with a request that is in flight already, as in a ring that was restored.
    pub fn take_again(&self, head: u16, chain: &mut Chain) -> Result<(), BrokenRing> {
        chain.fill(head, self.queue.chain(head))
    }

    /// Undoes the [`Self::pop`] of an unused `chain`. Several go back from the newest to the
    /// oldest. A chain behind which another has been answered can only be given back empty.
    pub fn put_back(&mut self, chain: &Chain) -> Result<(), BrokenRing> {
        let position = self.next_available.wrapping_sub(1);
        if self.queue.available_head(position) != chain.head() {
            return self.push(chain, 0);
        }
        self.next_available = position;
        Ok(())
    }

    /// Gives `chain` back, with `written` bytes in it. A driver that polls sees it at once.
    pub fn push(&mut self, chain: &Chain, written: u32) -> Result<(), BrokenRing> {
        self.push_together([(chain, written)])
    }

    /// Pushes each of `chains`, in such a way that the driver sees all of them or none.
    pub fn push_together<'a>(
        &mut self,
        chains: impl IntoIterator<Item = (&'a Chain, u32)>,
    ) -> Result<(), BrokenRing> {
        let mut position = self.next_used;
        for (chain, written) in chains {
            if chain.head() >= self.size() {
                return Err(virtio_queue::Error::InvalidDescriptorIndex.into());
            }
            self.queue.set_used_entry(position, chain.head(), written);
            position = position.wrapping_add(1);
        }
        let pushed = position.wrapping_sub(self.next_used);
        if pushed > 0 {
            self.next_used = position;
            self.unannounced = self.unannounced.saturating_add(pushed.into());
            self.queue.set_used_index(position);
        }
        Ok(())
    }

    /// Interrupts once for all that was pushed since the last call, if the driver wants it (2.7.7).
    pub fn announce(&mut self) {
        let pushed = std::mem::take(&mut self.unannounced);
        if pushed > 0 && self.wants_interrupt(pushed) && self.interrupt_event().is_some() {
            // First, so that the count holds all that the guest has seen.
            self.counters.interrupts.add(1);
            self.signals.raise(Source::Queue(self.index));
        }
    }

    /// Whether [`Self::announce`] would interrupt. A driver that has found the chains by itself
    /// wants no interrupt for them any more.
    pub(super) fn owes_interrupt(&mut self) -> bool {
        if self.unannounced > 0 && !self.wants_interrupt(self.unannounced) {
            self.unannounced = 0;
        }
        self.unannounced > 0
    }

    /// Asks the driver not to ring, because the device is looking anyway (2.7.10).
    pub fn silence_doorbell(&mut self) {
        // An event index that has been passed asks for nothing.
        if !self.has_event_index {
            self.queue.set_used_flags(NO_NOTIFY);
        }
    }

    /// Asks the driver to ring for its next request, and returns whether one came meanwhile.
    /// If none did, it is safe to sleep on [`Self::doorbell`].
    pub fn arm_doorbell(&mut self) -> bool {
        self.arm_doorbell_after(1)
    }

    /// Whether the driver has accepted `VIRTIO_F_EVENT_IDX`.
    pub fn has_event_index(&self) -> bool {
        self.has_event_index
    }

    /// Asks the driver to ring once `requests` are available, and returns whether as many are.
    /// Without [`Self::has_event_index`] it rings for each.
    pub fn arm_doorbell_after(&mut self, requests: u16) -> bool {
        let before_last = if self.has_event_index { requests.saturating_sub(1) } else { 0 };
        if self.has_event_index {
            self.queue.set_available_event(self.next_available.wrapping_add(before_last));
        } else {
            self.queue.set_used_flags(0);
        }
        // The driver writes its index and then reads what we ask for. We do the reverse.
        fence(Ordering::SeqCst);
        self.available() > before_last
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

    /// Whether the driver asked to hear of the last `pushed` chains (2.7.7.2).
    fn wants_interrupt(&self, pushed: u32) -> bool {
        // The driver writes its event index or flag and then reads our index. We do the reverse.
        fence(Ordering::SeqCst);
        if !self.has_event_index {
            return u32::from(self.queue.available_flags()) & VRING_AVAIL_F_NO_INTERRUPT == 0;
        }
        u32::from(self.next_used.wrapping_sub(self.queue.used_event()).wrapping_sub(1)) < pushed
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.take_kicks();
        self.mark_dirty();
    }
}
