//! The memory and the descriptors of one request, which are used again and again.

use turnstile_bare_common::line::Completed;
use turnstile_bare_common::step::{Framing, Request};

use crate::memory::{Buffer, Heap, PAGE_BYTES};
use crate::virtio::{Descriptor, Queue, Used};

/// How many descriptors a slot has to itself.
pub const DESCRIPTORS: u16 = 4;

const HEADER_BYTES: u32 = 16;

pub struct Slot {
    head: u16,
    framing: Framing,
    // These three are adjacent, so that one descriptor can span two of them.
    header: Buffer,
    pub data: Buffer,
    status: Buffer,
}

impl Slot {
    /// The `index`th slot of a queue, with page-aligned data and the usual framing.
    pub fn new(index: u16, bytes: u32, heap: &mut Heap) -> Self {
        Self::unusual(index, bytes, 0, Framing::Usual, heap)
    }

    pub fn unusual(
        index: u16,
        bytes: u32,
        misalign: u32,
        framing: Framing,
        heap: &mut Heap,
    ) -> Self {
        let padding = PAGE_BYTES - HEADER_BYTES + misalign;
        let mut memory = heap.allocate(padding + HEADER_BYTES + bytes + 1);
        memory.take(padding);
        let header = memory.take(HEADER_BYTES);
        let data = memory.take(bytes);
        Self { head: index * DESCRIPTORS, framing, header, data, status: memory }
    }

    /// Offers a request, without publishing it.
    pub fn submit(&mut self, queue: &mut Queue, kind: u32, sector: u64) {
        let header = self.header.contents();
        header[..4].copy_from_slice(&kind.to_le_bytes());
        header[8..].copy_from_slice(&sector.to_le_bytes());
        self.status.store(0, Completed::UNWRITTEN);

        let header = Descriptor::of(&self.header, false);
        let data = Descriptor::of(&self.data, matches!(kind, Request::READ | Request::GET_ID));
        let status = Descriptor::of(&self.status, true);
        let has_data = data.bytes != 0 && kind != Request::FLUSH;
        let join = |first: Descriptor, second: Descriptor| Descriptor {
            bytes: first.bytes + second.bytes,
            ..first
        };
        let front = Descriptor { bytes: HEADER_BYTES / 2, ..header };
        let back = Descriptor { address: front.address + u64::from(front.bytes), ..front };
        let chain: &[Descriptor] = match (self.framing, has_data) {
            (Framing::Usual, true) => &[header, data, status],
            (Framing::Usual | Framing::Joined, false) => &[header, status],
            (Framing::SplitHeader, true) => &[front, back, data, status],
            (Framing::SplitHeader, false) => &[front, back, status],
            (Framing::Joined, true) if data.device_writes => &[header, join(data, status)],
            (Framing::Joined, true) => &[join(header, data), status],
        };
        queue.push(self.head, chain);
    }

    /// Sends a request through an otherwise empty queue, and waits for it.
    pub fn execute(&mut self, queue: &mut Queue, kind: u32, sector: u64) -> Used {
        self.submit(queue, kind, sector);
        queue.complete(self.head)
    }

    pub fn status(&self) -> u8 {
        self.status.load(0)
    }

    pub fn assert_succeeded(&self) {
        assert!(self.status() == Completed::OK, "a request ended with status {}", self.status());
    }
}
