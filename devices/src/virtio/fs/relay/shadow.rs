//! The driver's end of the split virtqueue (2.7) that the server gets in place of the guest's.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use turnstile_sys::Event;
use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE,
    VRING_USED_F_NO_NOTIFY,
};
use virtio_queue::QueueState;
use virtio_queue::desc::split::Descriptor;

use crate::GuestRam;
use crate::virtio::fs::connection::QUEUE_SIZE;
use crate::virtio::split::SplitQueue;
use crate::virtio::{BackendEvents, Ring};

// The offsets in a queue's part of the file, for up to `QUEUE_SIZE` descriptors.
const AVAILABLE_RING: u64 = 16 << 10;
const USED_RING: u64 = 20 << 10;
pub(super) const RINGS_BYTES: usize = 32 << 10;

/// The indirect table at the start of a bounce buffer. The request follows, and then its reply.
pub(super) type Table = [Descriptor; 2];

#[expect(clippy::cast_possible_truncation, reason = "the flags are the lowest bits")]
const fn flag(bit: u32) -> u16 {
    bit as u16
}

pub(super) struct ShadowQueue {
    queue: SplitQueue,
    next_available: u16,
    next_used: u16,
    kick: Arc<Event>,
    call: Arc<Event>,
}

impl ShadowQueue {
    /// Makes an empty queue like `ring` at `start` in `memory`, and returns it with the server's end.
    pub(super) fn new(ring: &Ring, memory: &GuestRam, start: u64) -> io::Result<(Self, Ring)> {
        let state = QueueState {
            max_size: QUEUE_SIZE,
            size: ring.size(),
            ready: true,
            desc_table: start,
            avail_ring: start + AVAILABLE_RING,
            used_ring: start + USED_RING,
            ..QueueState::default()
        };
        let queue = SplitQueue::new(state, memory.clone())?;
        queue.set_available_index(0);
        queue.set_used_index(0);
        let kick = Arc::new(Event::new()?);
        let call = Arc::new(Event::new()?);
        let events = BackendEvents { kick: kick.clone(), call: Some(call.clone()), error: None };
        let server_ring = Ring::for_backend(ring.index(), state, memory.clone(), events)?;
        Ok((Self { queue, next_available: 0, next_used: 0, kick, call }, server_ring))
    }

    /// The table of a bounce buffer at `address`.
    pub(super) fn table(address: u64, request_len: u32, reply_len: u32) -> Table {
        let request = address + size_of::<Table>() as u64;
        let reply = request + u64::from(request_len);
        [
            Descriptor::new(request, request_len, flag(VRING_DESC_F_NEXT), 1),
            Descriptor::new(reply, reply_len, flag(VRING_DESC_F_WRITE), 0),
        ]
    }

    /// Offers the bounce buffer at `address` under the guest's own `head`. The server names waiting
    /// requests by that in a snapshot, which can therefore be restored without a relay.
    pub(super) fn offer(&mut self, head: u16, address: u64) {
        #[expect(clippy::cast_possible_truncation, reason = "the table has 32 bytes")]
        let len = size_of::<Table>() as u32;
        let descriptor = Descriptor::new(address, len, flag(VRING_DESC_F_INDIRECT), 0);
        self.queue.set_descriptor(head, descriptor);
        self.queue.set_available_head(self.next_available, head);
        self.next_available = self.next_available.wrapping_add(1);
        self.queue.set_available_index(self.next_available);
    }

    /// Rings the doorbell, unless the server is looking anyway (2.7.10).
    pub(super) fn notify(&self) {
        fence(Ordering::SeqCst);
        if self.queue.used_flags() & flag(VRING_USED_F_NO_NOTIFY) == 0 {
            self.kick.raise();
        }
    }

    /// Withdraws the latest offer if a server that has stopped at `position` has not taken it.
    pub(super) fn withdraw_after(&mut self, position: u16) -> Option<u16> {
        if self.next_available == position {
            return None;
        }
        self.next_available = self.next_available.wrapping_sub(1);
        self.queue.set_available_index(self.next_available);
        Some(self.queue.available_head(self.next_available))
    }

    pub(super) fn has_reply(&self) -> bool {
        self.queue.used_index() != self.next_used
    }

    /// The head of the next request that the server has answered, and the length of the reply.
    pub(super) fn take_reply(&mut self) -> Option<(u32, u32)> {
        if !self.has_reply() {
            return None;
        }
        let entry = self.queue.used_entry(self.next_used);
        self.next_used = self.next_used.wrapping_add(1);
        Some(entry)
    }

    /// Once interrupts are wanted and there is no reply, it is safe to sleep on [`Self::interrupt`].
    pub(super) fn want_interrupts(&self, wanted: bool) {
        self.queue.set_available_flags(if wanted { 0 } else { flag(VRING_AVAIL_F_NO_INTERRUPT) });
        fence(Ordering::SeqCst);
    }

    pub(super) fn interrupt(&self) -> BorrowedFd<'_> {
        self.call.fd()
    }
}
