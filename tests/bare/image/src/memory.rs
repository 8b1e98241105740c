//! The RAM after the image, and the page tables.

use core::ops::Range;
use core::slice;

use crate::boot::BootInfo;

pub const PAGE_BYTES: u32 = 4096;
pub const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// Present, writable, open to ring 3, and accessed, so that the CPU has nothing to write back.
pub const TABLE_FLAGS: u64 = 0x27;
/// A page has the flags of a table, and is dirty and 2 MiB large.
pub const PAGE_FLAGS: u64 = TABLE_FLAGS | 0xc0;

unsafe extern "C" {
    static image_start: u8;
    static image_end: u8;
    static mut page_map: [u64; 512];
}

/// Hands out RAM, and never takes it back.
pub struct Heap {
    free: Range<u64>,
}

impl Heap {
    pub fn new(boot: &BootInfo) -> Self {
        let mut start = &raw const image_end as u64;
        let mut end =
            boot.ram().find(|ram| ram.contains(&start)).expect("no RAM after the image").end;
        if (start..end).contains(&boot.initrd.start) {
            // Take the larger of the two sides.
            if boot.initrd.start - start > end.saturating_sub(boot.initrd.end) {
                end = boot.initrd.start;
            } else {
                start = boot.initrd.end;
            }
        }
        Self { free: start..end }
    }

    /// From the start of the image to the end of the last allocation.
    pub fn in_use(&self) -> Range<u64> {
        &raw const image_start as u64..self.free.start
    }

    /// The address of `bytes` of RAM, which this does not touch.
    pub fn reserve(&mut self, bytes: u64, alignment: u64) -> u64 {
        let start = self.free.start.next_multiple_of(alignment);
        assert!(start + bytes <= self.free.end, "no memory for {bytes} more bytes");
        self.free.start = start + bytes;
        start
    }

    /// Memory that starts on a page boundary, and that the host has yet to fault in.
    pub fn untouched(&mut self, bytes: u32) -> Buffer {
        Buffer { address: self.reserve(bytes.into(), PAGE_BYTES.into()), bytes }
    }

    /// Zeroed memory that starts on a page boundary.
    pub fn allocate(&mut self, bytes: u32) -> Buffer {
        let mut buffer = self.untouched(bytes);
        buffer.contents().fill(0);
        buffer
    }

    /// Maps `range` to itself. Entries only ever become present, so no TLB needs flushing, which
    /// ring 3 could not do.
    pub fn map(&mut self, range: Range<u64>) {
        for page in range.start / HUGE_PAGE_BYTES..range.end.div_ceil(HUGE_PAGE_BYTES) {
            let mut table = &raw mut page_map as u64;
            for shift in [18, 9, 0] {
                let entry = (table + (page >> shift) % 512 * 8) as *mut u64;
                // SAFETY: the entry lies in a page table, which no reference covers.
                unsafe {
                    if entry.read_volatile() == 0 {
                        entry.write_volatile(match shift {
                            0 => (page * HUGE_PAGE_BYTES) | PAGE_FLAGS,
                            _ => self.allocate(PAGE_BYTES).address | TABLE_FLAGS,
                        });
                    }
                    table = entry.read_volatile() & !u64::from(PAGE_BYTES - 1);
                }
            }
        }
    }
}

/// Memory that can be lent to a device.
pub struct Buffer {
    address: u64,
    bytes: u32,
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> u32 {
        self.bytes
    }

    /// Splits off the first `bytes`.
    pub fn take(&mut self, bytes: u32) -> Self {
        let front = Self { address: self.address, bytes };
        self.bytes = self.bytes.checked_sub(bytes).expect("the buffer is too short");
        self.address += u64::from(bytes);
        front
    }

    /// Another name for `bytes` of this buffer, from `offset` on.
    pub fn part(&mut self, offset: u32, bytes: u32) -> Self {
        assert!(offset + bytes <= self.bytes, "the buffer is too short");
        Self { address: self.address + u64::from(offset), bytes }
    }

    /// The bytes of a buffer that no device will have.
    pub fn leak(self) -> &'static mut [u8] {
        // SAFETY: the heap gave this memory to this buffer alone, and never takes it back.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.bytes as usize) }
    }

    /// Not to be called while a device has the buffer.
    pub fn contents(&mut self) -> &mut [u8] {
        // SAFETY: the heap gave this memory to this buffer alone.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.bytes as usize) }
    }

    /// Reads a field that a device may be writing.
    pub fn load<T: Into<u64>>(&self, offset: u32) -> T {
        // SAFETY: `field` checks bounds and alignment, and any bits make an integer.
        unsafe { self.field::<T>(offset).read_volatile() }
    }

    /// Writes a field that a device may be reading.
    pub fn store<T: Into<u64>>(&mut self, offset: u32, value: T) {
        // SAFETY: `field` checks bounds and alignment.
        unsafe { self.field::<T>(offset).write_volatile(value) }
    }

    fn field<T>(&self, offset: u32) -> *mut T {
        let field = (self.address + u64::from(offset)) as *mut T;
        assert!(offset as usize + size_of::<T>() <= self.bytes as usize && field.is_aligned());
        field
    }
}
