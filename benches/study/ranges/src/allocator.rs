//! vm-allocator's interval tree, behind the same interface.

use std::ops::Range;

use vm_allocator::{AddressAllocator, AllocPolicy, RangeInclusive};

use crate::Space;

/// vm-allocator looks two addresses away for a neighbour, so it would mishandle a range of one.
const UNIT: u64 = 2;

/// This tree's free ranges are nodes too, and it knows nothing of their sizes.
pub struct Allocator(AddressAllocator);

impl Allocator {
    /// All below `limit` is free. `limit` must be from 1 to half of `u64::MAX`.
    pub fn new(limit: u64) -> Self {
        Self(AddressAllocator::new(0, limit * UNIT).expect("the limit is not 0"))
    }
}

impl Space for Allocator {
    fn name(&self) -> &'static str {
        "vm-allocator"
    }

    fn take(&mut self, range: Range<u64>) {
        let policy = AllocPolicy::ExactMatch(range.start * UNIT);
        self.0.allocate((range.end - range.start) * UNIT, 1, policy).expect("the range is free");
    }

    fn allocate(&mut self, len: u64) -> Option<u64> {
        self.0
            .allocate(len * UNIT, 1, AllocPolicy::FirstMatch)
            .ok()
            .map(|range| range.start() / UNIT)
    }

    fn free(&mut self, range: Range<u64>) {
        let range =
            RangeInclusive::new(range.start * UNIT, range.end * UNIT - 1).expect("it is not empty");
        self.0.free(&range).expect("the range was taken");
    }
}
