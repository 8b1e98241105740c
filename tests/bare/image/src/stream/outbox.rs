//! A transmit queue, and the socket buffer that its packets point into.

use core::ops::Range;

use crate::memory::{Buffer, Heap};
use crate::virtio::{Descriptor, F_INDIRECT_DESC, INDIRECT_TABLE_BYTES, Queue};

/// A packet is a header and a payload.
const DESCRIPTORS: u16 = 2;
/// Room for an indirect table and the longest header.
const SLOT_BYTES: u32 = 128;

pub struct Outbox {
    pub queue: Queue,
    indirect: bool,
    slots: Buffer,
    /// A bit for each slot that the device has.
    busy: u128,
    /// Holds the stream's last [`Self::CAPACITY`] bytes.
    stream: Buffer,
    written: u64,
}

impl Outbox {
    pub const CAPACITY: u32 = 1 << 20;

    pub fn new(queue: Queue, features: u64, heap: &mut Heap) -> Self {
        Self {
            indirect: features & F_INDIRECT_DESC != 0,
            slots: heap.allocate(u32::from(queue.size() / DESCRIPTORS) * SLOT_BYTES),
            busy: 0,
            stream: heap.allocate(Self::CAPACITY),
            written: 0,
            queue,
        }
    }

    /// The length of the stream so far.
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Copies up to `limit` bytes to the end of the stream, as `write` would. Returns where they are.
    pub fn write(&mut self, data: &[u8], limit: u32) -> Range<u64> {
        let part = Self::contiguous(self.written..self.written + data.len() as u64, limit);
        let at = Self::place(part.start) as usize;
        let bytes = length(&part) as usize;
        self.stream.contents()[at..][..bytes].copy_from_slice(&data[..bytes]);
        self.written = part.end;
        part
    }

    /// The start of `part`, as far as one descriptor of at most `limit` bytes can hold it.
    pub fn contiguous(part: Range<u64>, limit: u32) -> Range<u64> {
        let limit = limit.min(Self::CAPACITY - Self::place(part.start));
        part.start..part.end.min(part.start + u64::from(limit))
    }

    pub fn has_room(&mut self) -> bool {
        let full = |this: &Self| this.first_free_slot() >= this.queue.size() / DESCRIPTORS;
        if full(self) {
            self.reap();
        }
        !full(self)
    }

    pub fn is_empty(&mut self) -> bool {
        self.reap();
        self.busy == 0
    }

    /// Offers a packet with a contiguous part of the stream, without publishing it.
    pub fn push(&mut self, header: &[u8], payload: Range<u64>) {
        while !self.has_room() {
            self.queue.publish();
        }
        let slot = self.first_free_slot();
        self.busy |= 1 << slot;
        let mut table = self.slots.part(u32::from(slot) * SLOT_BYTES, SLOT_BYTES);
        let mut rest = table.part(INDIRECT_TABLE_BYTES, header.len().try_into().expect("short"));
        rest.contents().copy_from_slice(header);
        let data = self.stream.part(Self::place(payload.start), length(&payload));
        let chain = [&rest, &data].map(|buffer| Descriptor::of(buffer, false));
        match slot * DESCRIPTORS {
            head if payload.is_empty() => self.queue.push(head, &chain[..1]),
            head if self.indirect => self.queue.push_indirect(head, chain, &mut table),
            head => self.queue.push(head, &chain),
        }
    }

    fn reap(&mut self) {
        while let Some(used) = self.queue.pop() {
            let bit = 1_u128.unbounded_shl((used.head / DESCRIPTORS).into());
            assert!(self.busy & bit != 0, "the device used descriptor {} again", used.head);
            self.busy &= !bit;
        }
    }

    fn first_free_slot(&self) -> u16 {
        self.busy.trailing_ones().try_into().expect("at most 128")
    }

    fn place(offset: u64) -> u32 {
        (offset % u64::from(Self::CAPACITY)).try_into().expect("less than a `u32`")
    }
}

/// The length of a packet's payload.
pub fn length(part: &Range<u64>) -> u32 {
    (part.end - part.start).try_into().expect("a payload is short")
}
