//! The driver's end of a split virtqueue.

use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Address, Bytes, GuestAddress};

use super::eventually;
use crate::GuestRam;
use crate::virtio::{Features, MAX_QUEUE_SIZE};

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;
const DESCRIPTOR_LEN: u64 = 16;
const AREA_LEN: u64 = 0x1000;

/// A piece of a request.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// Where the buffer starts.
    pub address: GuestAddress,
    /// The length in bytes.
    pub len: u32,
    /// Whether the device is to write it.
    pub writable: bool,
}

impl Buffer {
    /// A buffer that the device reads.
    pub fn readable(address: GuestAddress, len: u32) -> Self {
        Self { address, len, writable: false }
    }

    /// A buffer that the device writes.
    pub fn writable(address: GuestAddress, len: u32) -> Self {
        Self { address, len, writable: true }
    }

    fn descriptor(self, next: Option<u16>) -> Descriptor {
        let flags = if self.writable { WRITE } else { 0 } | next.map_or(0, |_| NEXT);
        Descriptor::new(self.address.0, self.len, flags, next.unwrap_or(0))
    }
}

/// An entry of the used ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Used {
    /// The request's first descriptor.
    pub head: u16,
    /// How many bytes the device says that it wrote.
    pub len: u32,
}

/// Hands out descriptors in a circle, so no more than [`Self::SIZE`] may be in flight.
pub struct DriverQueue {
    memory: GuestRam,
    index: u16,
    doorbell: Box<dyn Fn() + Send + Sync>,
    event_idx: bool,
    next_descriptor: u16,
    offered: u16,
    seen: u16,
}

impl DriverQueue {
    /// The number of descriptors.
    pub const SIZE: u16 = MAX_QUEUE_SIZE;

    pub(super) fn new(
        memory: &GuestRam,
        index: u16,
        doorbell: impl Fn() + Send + Sync + 'static,
        features: Features,
    ) -> Self {
        let queue = Self {
            memory: memory.clone(),
            index,
            doorbell: Box::new(doorbell),
            event_idx: features.has(VIRTIO_RING_F_EVENT_IDX),
            next_descriptor: 0,
            offered: 0,
            seen: 0,
        };
        for area in queue.areas() {
            memory.write_slice(&[0; 0x1000], area).unwrap();
        }
        queue
    }

    /// The descriptor table, the available ring and the used ring.
    pub fn areas(&self) -> [GuestAddress; 3] {
        [1, 2, 3].map(|area| GuestAddress((3 * u64::from(self.index) + area) * AREA_LEN))
    }

    /// Offers a chain of `buffers`, and returns its head.
    pub fn submit(&mut self, buffers: &[Buffer]) -> u16 {
        let head = self.next_descriptor;
        for (position, buffer) in buffers.iter().enumerate() {
            let index = self.take_descriptor();
            let next = if position + 1 < buffers.len() { Some(self.next_descriptor) } else { None };
            self.set_descriptor(index, buffer.descriptor(next));
        }
        self.offer(head)
    }

    /// Offers a chain of `buffers` through an indirect table at `table`.
    pub fn submit_indirect(&mut self, table: GuestAddress, buffers: &[Buffer]) -> u16 {
        let count = u16::try_from(buffers.len()).unwrap();
        for (index, buffer) in (0..).zip(buffers) {
            let descriptor = buffer.descriptor(Some(index + 1).filter(|next| *next < count));
            self.memory
                .write_obj(descriptor, table.unchecked_add(DESCRIPTOR_LEN * u64::from(index)))
                .unwrap();
        }
        let head = self.take_descriptor();
        self.set_descriptor(head, Descriptor::new(table.0, 16 * u32::from(count), INDIRECT, 0));
        self.offer(head)
    }

    /// Offers each of `buffers` as a chain of its own, so that the device sees all or none.
    pub fn submit_together(&mut self, buffers: &[Buffer]) {
        let Some((last, others)) = buffers.split_last() else { return };
        for buffer in others {
            let head = self.take_descriptor();
            self.set_descriptor(head, buffer.descriptor(None));
            self.store(self.areas()[1], 2 + self.offered % Self::SIZE, head);
            self.offered = self.offered.wrapping_add(1);
        }
        self.submit(&[*last]);
        // The device may have asked to hear of any of the others.
        (self.doorbell)();
    }

    /// The head that the next chain will have.
    pub fn next_head(&self) -> u16 {
        self.next_descriptor
    }

    /// Writes one entry of the table, valid or not.
    pub fn set_descriptor(&self, index: u16, descriptor: Descriptor) {
        let address = self.areas()[0].unchecked_add(DESCRIPTOR_LEN * u64::from(index));
        self.memory.write_obj(descriptor, address).unwrap();
    }

    /// Makes `head` available, and rings if the device asks for that.
    pub fn offer(&mut self, head: u16) -> u16 {
        let available = self.areas()[1];
        let position = self.offered;
        self.offered = position.wrapping_add(1);
        self.store(available, 2 + position % Self::SIZE, head);
        self.store(available, 1, self.offered);
        fence(Ordering::SeqCst);
        if self.wants_doorbell_at(position) {
            (self.doorbell)();
        }
        head
    }

    /// Whether the device has asked for a doorbell with the next chain.
    pub fn wants_doorbell(&self) -> bool {
        self.wants_doorbell_at(self.offered)
    }

    fn wants_doorbell_at(&self, position: u16) -> bool {
        let used = self.areas()[2];
        if self.event_idx {
            self.load(used, 2 + 4 * Self::SIZE) == position
        } else {
            self.load(used, 0) == 0
        }
    }

    /// Asks for an interrupt at the next completion, or for none.
    pub fn want_interrupt(&self, wanted: bool) {
        let available = self.areas()[1];
        self.store(available, 0, u16::from(!wanted && !self.event_idx));
        self.store(available, 2 + Self::SIZE, self.seen.wrapping_sub((!wanted).into()));
    }

    /// The next completion, if there is one.
    pub fn poll(&mut self) -> Option<Used> {
        let used = self.areas()[2];
        if self.load(used, 1) == self.seen {
            return None;
        }
        let entry = 2 + 4 * (self.seen % Self::SIZE);
        self.seen = self.seen.wrapping_add(1);
        let len =
            u32::from(self.load(used, entry + 2)) | u32::from(self.load(used, entry + 3)) << 16;
        Some(Used { head: self.load(used, entry), len })
    }

    /// Waits for the next completion.
    #[track_caller]
    pub fn wait(&mut self) -> Used {
        eventually(|| self.poll())
    }

    fn take_descriptor(&mut self) -> u16 {
        let following = (self.next_descriptor + 1) % Self::SIZE;
        std::mem::replace(&mut self.next_descriptor, following)
    }

    fn load(&self, area: GuestAddress, word: u16) -> u16 {
        self.memory.load(area.unchecked_add(2 * u64::from(word)), Ordering::Acquire).unwrap()
    }

    fn store(&self, area: GuestAddress, word: u16, value: u16) {
        self.memory
            .store(value, area.unchecked_add(2 * u64::from(word)), Ordering::Release)
            .unwrap();
    }
}
