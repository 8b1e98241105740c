//! The addresses that an IOMMU translates for a container.
//!
//! The addresses end at the IOMMU's width. Below that the kernel leaves out the range for interrupts,
//! AMD's HyperTransport range, and whatever the firmware has reserved for a device.

use std::ops::{Range, RangeInclusive};

const PAGE: u64 = 4096;

/// Whole pages that may be mapped for DMA, in ascending order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IovaRanges(Vec<Range<u64>>);

impl IovaRanges {
    /// The whole pages within the ranges that the kernel reports.
    pub(super) fn new(reported: impl IntoIterator<Item = RangeInclusive<u64>>) -> Self {
        let mut ranges = Vec::new();
        for range in reported {
            ranges.push(page_above(*range.start())..page_below(range.end().saturating_add(1)));
        }
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| range.start);
        Self(ranges)
    }

    /// Takes away every page that `reserved` touches.
    pub(super) fn remove(&mut self, reserved: &Range<u64>) {
        let mut kept = self.within(&(0..page_below(reserved.start)));
        kept.extend(self.within(&(page_above(reserved.end)..u64::MAX)));
        self.0 = kept;
    }

    /// The address above the highest that the IOMMU translates.
    pub fn end(&self) -> u64 {
        self.0.last().map_or(0, |last| last.end)
    }

    /// The parts of `range` that devices can reach.
    pub fn within(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let clip = |valid: &Range<u64>| valid.start.max(range.start)..valid.end.min(range.end);
        self.0.iter().map(clip).filter(|part| !part.is_empty()).collect()
    }

    /// The parts of `range` that devices cannot reach.
    pub fn holes_in(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let mut holes = Vec::new();
        let mut start = range.start;
        for part in self.within(range) {
            holes.push(start..part.start);
            start = part.end;
        }
        holes.push(start..range.end);
        holes.retain(|hole| !hole.is_empty());
        holes
    }
}

fn page_below(address: u64) -> u64 {
    address / PAGE * PAGE
}

fn page_above(address: u64) -> u64 {
    page_below(address.saturating_add(PAGE - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_region_takes_each_page_that_it_touches() {
        let mut valid = IovaRanges::new([0x8000..=u64::MAX, 0..=0x5fff]);
        valid.remove(&(0x1800..0x2001));
        valid.remove(&(0x5000..0x9000));
        assert_eq!(valid.within(&(0..0xa000)), [0..0x1000, 0x3000..0x5000, 0x9000..0xa000]);
    }
}
