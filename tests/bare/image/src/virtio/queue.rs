//! A split virtqueue (2.7) that is polled, and asks for no interrupts.

use core::sync::atomic::{Ordering, fence};

use super::Doorbell;
use crate::cpu::now;
use crate::memory::{Buffer, Heap};

const MAX_SIZE: u16 = 256;

const DESCRIPTOR_BYTES: u32 = 16;
const DESC_F_NEXT: u16 = 1;
const DESC_F_WRITE: u16 = 2;
const DESC_F_INDIRECT: u16 = 4;

/// What [`Queue::push_indirect`] needs.
pub const INDIRECT_TABLE_BYTES: u32 = 2 * DESCRIPTOR_BYTES;

// Both rings are flags, an index, the entries and an event index.
const FLAGS: u32 = 0;
const INDEX: u32 = 2;
const ENTRIES: u32 = 4;
const AVAIL_ENTRY_BYTES: u32 = 2;
const USED_ENTRY_BYTES: u32 = 8;
const AVAIL_F_NO_INTERRUPT: u16 = 1;
const USED_F_NO_NOTIFY: u16 = 1;

/// `used_event` is kept this far ahead of the device, so that it is never reached.
const USED_EVENT_LEAD: u16 = 0x8000;
/// `used_event` moves seldom, because it shares a cache line with what the device reads.
const USED_EVENT_PERIOD: u16 = 0x1000;

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub address: u64,
    pub bytes: u32,
    pub device_writes: bool,
}

impl Descriptor {
    pub fn of(buffer: &Buffer, device_writes: bool) -> Self {
        Self { address: buffer.address(), bytes: buffer.len(), device_writes }
    }

    fn store(&self, table: &mut Buffer, index: u16, flags: u16, next: u16) {
        let at = u32::from(index) * DESCRIPTOR_BYTES;
        table.store(at, self.address);
        table.store(at + 8, self.bytes);
        table.store(at + 12, flags | if self.device_writes { DESC_F_WRITE } else { 0 });
        table.store(at + 14, next);
    }
}

pub struct Used {
    pub head: u16,
    pub written: u32,
}

/// Notifications, and the time that they took.
#[derive(Clone, Copy, Default)]
pub struct Kicks {
    pub count: u64,
    pub cycles: u64,
}

pub struct Queue {
    index: u16,
    size: u16,
    doorbell: Doorbell,
    event_idx: bool,
    table: Buffer,
    avail: Buffer,
    used: Buffer,
    next_avail: u16,
    published: u16,
    next_used: u16,
    kicks: Kicks,
}

impl Queue {
    pub fn new(
        index: u16,
        max_size: u16,
        doorbell: Doorbell,
        event_idx: bool,
        heap: &mut Heap,
    ) -> Self {
        let size = max_size.min(MAX_SIZE);
        assert!(size.is_power_of_two(), "a queue of {size} entries");
        let entries = u32::from(size);
        let mut queue = Self {
            index,
            size,
            doorbell,
            event_idx,
            table: heap.allocate(entries * DESCRIPTOR_BYTES),
            avail: heap.allocate(ENTRIES + entries * AVAIL_ENTRY_BYTES + 2),
            used: heap.allocate(ENTRIES + entries * USED_ENTRY_BYTES + 2),
            next_avail: 0,
            published: 0,
            next_used: 0,
            kicks: Kicks::default(),
        };
        queue.suppress_interrupts();
        queue
    }

    pub fn size(&self) -> u16 {
        self.size
    }

    pub fn areas(&self) -> [u64; 3] {
        [&self.table, &self.avail, &self.used].map(Buffer::address)
    }

    /// The notifications sent since the last call.
    pub fn take_kicks(&mut self) -> Kicks {
        core::mem::take(&mut self.kicks)
    }

    /// Writes a chain to the descriptors from `head` on, and offers it.
    pub fn push(&mut self, head: u16, chain: &[Descriptor]) {
        for (position, descriptor) in (1..).zip(chain) {
            let next =
                if usize::from(position) < chain.len() { Some(head + position) } else { None };
            self.describe(head + position - 1, descriptor, next);
        }
        self.offer(head);
    }

    /// Offers a pair of descriptors through `table` (2.7.5.3).
    pub fn push_indirect(&mut self, head: u16, pair: [Descriptor; 2], table: &mut Buffer) {
        pair[0].store(table, 0, DESC_F_NEXT, 1);
        pair[1].store(table, 1, 0, 0);
        let table = Descriptor::of(&table.part(0, INDIRECT_TABLE_BYTES), false);
        table.store(&mut self.table, head, DESC_F_INDIRECT, 0);
        self.offer(head);
    }

    pub fn describe(&mut self, index: u16, descriptor: &Descriptor, next: Option<u16>) {
        let flags = if next.is_some() { DESC_F_NEXT } else { 0 };
        descriptor.store(&mut self.table, index, flags, next.unwrap_or(0));
    }

    /// Adds to the available ring. The device sees nothing until [`Self::publish`].
    pub fn offer(&mut self, head: u16) {
        self.avail.store(self.entry(self.next_avail, AVAIL_ENTRY_BYTES), head);
        self.next_avail = self.next_avail.wrapping_add(1);
    }

    /// Shows the device what was offered, and notifies it if it asks for that (2.7.13).
    pub fn publish(&mut self) {
        let old = self.published;
        let new = self.next_avail;
        if old == new {
            return;
        }
        fence(Ordering::Release);
        self.avail.store(INDEX, new);
        self.published = new;
        // A device that is going to sleep asks for notifications and then reads the index. Without
        // a full fence on both sides, each could miss the other's write.
        fence(Ordering::SeqCst);
        let wanted = if self.event_idx {
            let avail_event: u16 = self.used.load(self.used.len() - 2);
            avail_event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            self.used.load::<u16>(FLAGS) & USED_F_NO_NOTIFY == 0
        };
        if wanted {
            let start = now();
            self.doorbell.ring(self.index);
            self.kicks.count += 1;
            self.kicks.cycles += now() - start;
        }
    }

    pub fn pop(&mut self) -> Option<Used> {
        if self.used.load::<u16>(INDEX) == self.next_used {
            return None;
        }
        fence(Ordering::Acquire);
        let at = self.entry(self.next_used, USED_ENTRY_BYTES);
        let head = self.used.load::<u32>(at).try_into().expect("a used ID that is no descriptor");
        self.next_used = self.next_used.wrapping_add(1);
        if self.next_used.is_multiple_of(USED_EVENT_PERIOD) {
            self.suppress_interrupts();
        }
        Some(Used { head, written: self.used.load(at + 4) })
    }

    /// Publishes the only request in the queue, which starts at `head`, and waits for it.
    pub fn complete(&mut self, head: u16) -> Used {
        self.publish();
        loop {
            if let Some(used) = self.pop() {
                assert!(used.head == head, "the device used descriptor {}", used.head);
                return used;
            }
        }
    }

    /// 2.7.7.1: the flag must stay clear once `EVENT_IDX` is negotiated.
    fn suppress_interrupts(&mut self) {
        if self.event_idx {
            self.avail.store(self.avail.len() - 2, self.next_used.wrapping_add(USED_EVENT_LEAD));
        } else {
            self.avail.store(FLAGS, AVAIL_F_NO_INTERRUPT);
        }
    }

    fn entry(&self, index: u16, entry_bytes: u32) -> u32 {
        ENTRIES + u32::from(index & (self.size - 1)) * entry_bytes
    }
}
