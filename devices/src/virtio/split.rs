//! The layout of a split virtqueue (2.7) in the guest's memory.
//!
//! Its areas are looked up and checked once. A lookup for each access would cost a network stream
//! more than copying its data does.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};

use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState};
use vm_memory::{GuestAddress, VolatileMemory, VolatileSlice};

use super::error::BrokenRing;
use crate::GuestRam;

// Both rings start with two words, and end with the other side's event index (2.7.6, 2.7.8).
const FLAGS: usize = 0;
const INDEX: usize = 1;
const HEADER_WORDS: usize = 2;

const DESCRIPTOR_LEN: usize = size_of::<Descriptor>();

/// An array in the guest's RAM, which its [`SplitQueue`] keeps mapped.
struct Area<T>(NonNull<[T]>);

// SAFETY: an area is only ever shared, like a `&[T]`.
unsafe impl<T: Sync> Send for Area<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Area<T> {}

impl<T> Area<T> {
    /// # Safety
    ///
    /// `T` must be an atomic integer, and the area must not be used after `memory` is unmapped.
    unsafe fn new(memory: &GuestRam, address: u64, len: usize) -> Result<Self, BrokenRing> {
        match memory.locate(GuestAddress(address)) {
            Some((start, room))
                if room >= len * size_of::<T>() && start.cast::<T>().is_aligned() =>
            {
                Ok(Self(NonNull::slice_from_raw_parts(start.cast(), len)))
            }
            _ => Err(BrokenRing::OutsideMemory),
        }
    }
}

impl<T> Deref for Area<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the array is aligned and mapped, and atomics may hold any value and change at
        // any time.
        unsafe { self.0.as_ref() }
    }
}

/// A queue's descriptor table and its two rings. Positions in a ring wrap at 2^16.
pub(super) struct SplitQueue {
    size: u16,
    addresses: [GuestAddress; 3],
    /// Two words for each descriptor.
    table: Area<AtomicU64>,
    available: Area<AtomicU16>,
    used_header: Area<AtomicU16>,
    /// A head and a length for each entry.
    used_entries: Area<AtomicU32>,
    available_event: Area<AtomicU16>,
    memory: GuestRam,
}

impl SplitQueue {
    /// Each area must lie within one region of RAM.
    pub(super) fn new(setup: QueueState, memory: GuestRam) -> Result<Self, BrokenRing> {
        // This checks the alignments, and that the size is a power of two.
        Queue::try_from(setup)?;
        let QueueState { size, desc_table, avail_ring, used_ring, .. } = setup;
        let entries = usize::from(size);
        let used_entries = used_ring.saturating_add(4);
        let available_event = used_entries.saturating_add(8 * u64::from(size));
        // SAFETY: the types are atomic, and the areas stay private beside `memory`.
        unsafe {
            Ok(Self {
                size,
                addresses: [desc_table, avail_ring, used_ring].map(GuestAddress),
                table: Area::new(&memory, desc_table, 2 * entries)?,
                available: Area::new(&memory, avail_ring, HEADER_WORDS + entries + 1)?,
                used_header: Area::new(&memory, used_ring, HEADER_WORDS)?,
                used_entries: Area::new(&memory, used_entries, 2 * entries)?,
                available_event: Area::new(&memory, available_event, 1)?,
                memory,
            })
        }
    }

    pub(super) fn size(&self) -> u16 {
        self.size
    }

    pub(super) fn memory(&self) -> &GuestRam {
        &self.memory
    }

    /// The descriptor table, the available ring and the used ring.
    pub(super) fn addresses(&self) -> [GuestAddress; 3] {
        self.addresses
    }

    /// Notes that the device writes to the used ring.
    pub(super) fn mark_dirty(&self) {
        let [.., used_ring] = self.addresses;
        let len = size_of_val(&*self.used_header)
            + size_of_val(&*self.used_entries)
            + size_of_val(&*self.available_event);
        self.memory.mark_dirty(used_ring, len);
    }

    pub(super) fn available_flags(&self) -> u16 {
        load(&self.available[FLAGS])
    }

    #[inline]
    pub(super) fn available_index(&self) -> u16 {
        load(&self.available[INDEX])
    }

    #[inline]
    pub(super) fn available_head(&self, position: u16) -> u16 {
        load(&self.available[HEADER_WORDS + self.slot(position)])
    }

    /// The position in the used ring for which the driver wants an interrupt.
    pub(super) fn used_event(&self) -> u16 {
        load(&self.available[HEADER_WORDS + usize::from(self.size)])
    }

    pub(super) fn set_used_flags(&self, flags: u16) {
        store(&self.used_header[FLAGS], flags);
    }

    pub(super) fn used_index(&self) -> u16 {
        load(&self.used_header[INDEX])
    }

    /// Shows the driver the entries before `index`, and all that was written to their buffers.
    #[inline]
    pub(super) fn set_used_index(&self, index: u16) {
        store(&self.used_header[INDEX], index);
    }

    #[inline]
    pub(super) fn set_used_entry(&self, position: u16, head: u16, written: u32) {
        let entry = &self.used_entries[2 * self.slot(position)..][..2];
        entry[0].store(u32::from(head).to_le(), Ordering::Relaxed);
        entry[1].store(written.to_le(), Ordering::Relaxed);
    }

    /// Asks for a doorbell with the chain at `position` in the available ring.
    pub(super) fn set_available_event(&self, position: u16) {
        store(&self.available_event[0], position);
    }

    /// The descriptors of the chain at `head`, which never end if it loops. They end before the
    /// last at a bad index, at a bad table, and at 4 GiB (2.7.5.2).
    #[inline]
    pub(super) fn chain(&self, head: u16) -> Descriptors<'_> {
        Descriptors { queue: self, indirect: None, next: head, bytes: 0 }
    }

    #[inline]
    fn slot(&self, position: u16) -> usize {
        usize::from(position & (self.size - 1))
    }

    #[inline]
    fn descriptor(&self, index: u16) -> Option<Descriptor> {
        let words = self.table.get(2 * usize::from(index)..2 * usize::from(index) + 2)?;
        let address = u64::from_le(words[0].load(Ordering::Relaxed));
        let rest = u64::from_le(words[1].load(Ordering::Relaxed));
        #[expect(clippy::cast_possible_truncation, reason = "each cast cuts out a field")]
        Some(Descriptor::new(address, rest as u32, (rest >> 32) as u16, (rest >> 48) as u16))
    }

    /// The table that `descriptor` refers to (2.7.5.3). It need not be aligned.
    fn indirect_table(&self, descriptor: Descriptor) -> Option<VolatileSlice<'_>> {
        let len = descriptor.len() as usize;
        let (start, room) = self.memory.locate(descriptor.addr())?;
        if len > room || !len.is_multiple_of(DESCRIPTOR_LEN) {
            return None;
        }
        // SAFETY: the bytes lie in RAM that `self` keeps mapped, and are only accessed as volatile.
        Some(unsafe { VolatileSlice::new(start.as_ptr(), len) })
    }
}

/// The driver's side, for a queue that this process offers to a server.
impl SplitQueue {
    pub(super) fn set_descriptor(&self, index: u16, descriptor: Descriptor) {
        let rest = u64::from(descriptor.len())
            | u64::from(descriptor.flags()) << 32
            | u64::from(descriptor.next()) << 48;
        let words = &self.table[2 * self.slot(index)..][..2];
        words[0].store(descriptor.addr().0.to_le(), Ordering::Relaxed);
        words[1].store(rest.to_le(), Ordering::Relaxed);
    }

    pub(super) fn set_available_flags(&self, flags: u16) {
        store(&self.available[FLAGS], flags);
    }

    pub(super) fn set_available_head(&self, position: u16, head: u16) {
        store(&self.available[HEADER_WORDS + self.slot(position)], head);
    }

    pub(super) fn set_available_index(&self, index: u16) {
        store(&self.available[INDEX], index);
    }

    pub(super) fn used_flags(&self) -> u16 {
        load(&self.used_header[FLAGS])
    }

    /// The head at `position` in the used ring, and how many bytes were written.
    pub(super) fn used_entry(&self, position: u16) -> (u32, u32) {
        let entry = &self.used_entries[2 * self.slot(position)..][..2];
        let [head, written] = [0, 1].map(|word| entry[word].load(Ordering::Relaxed));
        (u32::from_le(head), u32::from_le(written))
    }
}

/// A walk along a chain. The caller stops at the descriptor that has no next.
pub(super) struct Descriptors<'a> {
    queue: &'a SplitQueue,
    indirect: Option<VolatileSlice<'a>>,
    next: u16,
    bytes: u32,
}

impl Descriptors<'_> {
    #[inline]
    fn load(&self) -> Option<Descriptor> {
        let Some(table) = &self.indirect else { return self.queue.descriptor(self.next) };
        Some(table.get_ref(usize::from(self.next) * DESCRIPTOR_LEN).ok()?.load())
    }
}

impl Iterator for Descriptors<'_> {
    type Item = Descriptor;

    #[inline]
    fn next(&mut self) -> Option<Descriptor> {
        let mut descriptor = self.load()?;
        while descriptor.refers_to_indirect_table() {
            // Tables do not nest (2.7.5.3.1).
            if self.indirect.is_some() {
                return None;
            }
            self.indirect = Some(self.queue.indirect_table(descriptor)?);
            self.next = 0;
            descriptor = self.load()?;
        }
        self.bytes = self.bytes.checked_add(descriptor.len())?;
        self.next = descriptor.next();
        Some(descriptor)
    }
}

#[inline]
fn load(word: &AtomicU16) -> u16 {
    u16::from_le(word.load(Ordering::Acquire))
}

#[inline]
fn store(word: &AtomicU16, value: u16) {
    word.store(value.to_le(), Ordering::Release);
}
