//! What lies at a guest address, for the count of EPT violations.

use std::ops::Range;

use crate::arch;
use crate::memory::{WindowRequest, Windows};

#[derive(Clone, Debug)]
pub(crate) struct RegionMap(Vec<(Range<u64>, &'static str)>);

impl RegionMap {
    /// The name of all that is neither RAM nor a window.
    pub(super) const MMIO: &str = "mmio";
    pub(super) const NAMES: [&str; 4] = ["ram", "dax", "pmem", Self::MMIO];

    pub(crate) fn with_ram(bytes: u64) -> Self {
        Self(arch::ram_ranges(bytes).map(|range| (range, "ram")).collect())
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

    pub(super) fn name(&self, address: u64) -> &'static str {
        self.0
            .iter()
            .find(|(range, _)| range.contains(&address))
            .map_or(Self::MMIO, |(_, name)| name)
    }
}
