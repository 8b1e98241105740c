//! A receive queue, and its buffers.

use crate::memory::{Buffer, Heap};
use crate::virtio::{Descriptor, Queue};

/// How a driver fills its queue.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The descriptors of one buffer.
    pub pieces: u16,
    pub piece_bytes: u32,
    /// Buffers go back to the device once this many descriptors are free.
    pub refill_at: u16,
}

pub struct Inbox {
    pub queue: Queue,
    layout: Layout,
    memory: Buffer,
    /// Descriptors that are offered again, but not yet published.
    free: u16,
}

impl Inbox {
    pub fn new(queue: Queue, layout: Layout, heap: &mut Heap) -> Self {
        let buffers = queue.size() / layout.pieces;
        let memory = heap.allocate(u32::from(queue.size()) * layout.piece_bytes);
        let mut inbox = Self { queue, layout, memory, free: 0 };
        for buffer in 0..buffers {
            inbox.offer(buffer * layout.pieces);
        }
        inbox.queue.publish();
        inbox
    }

    /// What the device has written to the next buffer.
    pub fn pop(&mut self) -> Option<&[u8]> {
        let Layout { pieces, piece_bytes, .. } = self.layout;
        let used = self.queue.pop()?;
        assert!(used.written <= u32::from(pieces) * piece_bytes, "a buffer has overflowed");
        self.offer(used.head);
        self.free += pieces;
        let start = usize::from(used.head) * piece_bytes as usize;
        Some(&self.memory.contents()[start..][..used.written as usize])
    }

    pub fn refill(&mut self) {
        if self.free >= self.layout.refill_at {
            self.free = 0;
            self.queue.publish();
        }
    }

    fn offer(&mut self, head: u16) {
        let end = head + self.layout.pieces;
        let bytes = self.layout.piece_bytes;
        for index in head..end {
            let address = self.memory.address() + u64::from(index) * u64::from(bytes);
            let next = Some(index + 1).filter(|&next| next < end);
            self.queue.describe(index, &Descriptor { address, bytes, device_writes: true }, next);
        }
        self.queue.offer(head);
    }
}
