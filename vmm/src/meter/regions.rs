//! What lies at a guest address, for the count of EPT violations.

use std::ops::Range;

use crate::arch::layout;
use crate::memory::Windows;

#[derive(Clone, Debug)]
pub(crate) struct RegionMap(Vec<(Range<u64>, &'static str)>);

impl RegionMap {
    /// The name of all that is neither RAM nor a window.
    pub(super) const MMIO: &str = "mmio";
    pub(super) const NAMES: [&str; 4] = ["ram", "dax", "pmem", Self::MMIO];

    pub(crate) fn with_ram(bytes: u64) -> Self {
        Self(layout::ram(bytes).map(|range| (range, "ram")).collect())
    }

    pub(crate) fn with_windows(mut self, windows: &Windows) -> Self {
        self.0.extend(windows.all().map(|(window, name, _)| (window.guest_range(), name)));
        self
    }

    pub(super) fn name(&self, address: u64) -> &'static str {
        self.0
            .iter()
            .find(|(range, _)| range.contains(&address))
            .map_or(Self::MMIO, |(_, name)| name)
    }
}
