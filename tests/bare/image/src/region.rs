//! A device's memory, which the guest reads and writes like RAM.

use core::ops::Range;
use core::slice;

use turnstile_bare_common::line::{Accessed, Line};
use turnstile_bare_common::pattern::checksum;
use turnstile_bare_common::step::{Access, Operation};

use crate::console::print;
use crate::memory::Heap;

pub struct Region(pub Range<u64>);

impl Region {
    pub fn len(&self) -> u64 {
        self.0.end - self.0.start
    }

    /// Enters a part in the page tables, without touching it.
    pub fn map(&self, offset: u64, bytes: u64, heap: &mut Heap) {
        assert!(offset + bytes <= self.len(), "the region has only {} bytes", self.len());
        heap.map(self.0.start + offset..self.0.start + offset + bytes);
    }

    pub fn part(&mut self, offset: u64, bytes: u32, heap: &mut Heap) -> &mut [u8] {
        self.map(offset, bytes.into(), heap);
        // SAFETY: the part is mapped, and is no other object's. Scripts let the host change it only
        // between steps.
        unsafe { slice::from_raw_parts_mut((self.0.start + offset) as *mut u8, bytes as usize) }
    }

    pub fn access(&mut self, Access { operation, offset, bytes, fill }: Access, heap: &mut Heap) {
        if operation == Operation::Write {
            self.part(offset, bytes, heap).fill(fill);
        }
        // A write may have been dropped, so the compiler must not assume what is there.
        let contents = core::hint::black_box(self.part(offset, bytes, heap));
        print(Line::Accessed(Accessed { checksum: checksum(contents) }));
    }
}
