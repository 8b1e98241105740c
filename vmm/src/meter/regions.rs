//! What lies at a guest address, for the count of EPT violations.

use std::ops::Range;

use crate::memory::{WindowRequest, Windows};
use crate::stats::Region;

#[derive(Clone, Debug)]
pub(crate) struct RegionMap(Vec<(Range<u64>, &'static str)>);

impl RegionMap {
    /// The name of all that is neither RAM nor a window.
    pub(super) const MMIO: &str = "mmio";
    pub(super) const NAMES: [&str; 4] = ["ram", "dax", "pmem", Self::MMIO];

    pub(crate) fn with_ram(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self(ranges.into_iter().map(|range| (range, "ram")).collect())
    }

    pub(super) fn with_windows(mut self, windows: &Windows) -> Self {
        for (request, window) in windows.iter() {
            let name = match request {
                WindowRequest::Pmem { .. } => "pmem",
                WindowRequest::Dax { .. } => "dax",
            };
            self.0.push((window.guest_range(), name));
        }
        self
    }

    /// Fails if there are no regions, or one has a name that is not known.
    pub(super) fn from_stats(regions: &[Region]) -> Option<Self> {
        let mut map = Vec::new();
        for region in regions {
            let name = Self::NAMES.into_iter().find(|name| *name == region.name)?;
            map.push((region.start..region.end, name));
        }
        if map.is_empty() { None } else { Some(Self(map)) }
    }

    pub(super) fn to_stats(&self) -> Vec<Region> {
        let region = |(range, name): &(Range<u64>, &str)| Region {
            name: name.to_string(),
            start: range.start,
            end: range.end,
        };
        self.0.iter().map(region).collect()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Range<u64>, &'static str)> {
        self.0.iter().cloned()
    }

    /// The position of a region's name in [`Self::NAMES`].
    pub(super) fn index(name: &str) -> usize {
        Self::NAMES.iter().position(|known| *known == name).expect("every region has such a name")
    }

    pub(super) fn name(&self, address: u64) -> &'static str {
        self.0
            .iter()
            .find(|(range, _)| range.contains(&address))
            .map_or(Self::MMIO, |(_, name)| name)
    }
}
