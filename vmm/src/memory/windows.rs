//! Places the windows of pmem and DAX, and large BARs, above the guest's RAM.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use turnstile_devices::vfio::Bar;
use turnstile_devices::virtio::pmem::Pmem;
use turnstile_devices::window::Window;

use crate::arch;

/// Enough for any section of memory that a guest's kernel manages as one.
const ALIGNMENT: u64 = 1 << 30;

/// A device's need of guest addresses at which it maps files.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WindowRequest {
    /// Memory that the guest's kernel manages itself. A restored guest may know its `start` already.
    Pmem { len: u64, read_only: bool, start: Option<u64> },
    /// A BAR, which lies in the PCI bus's high window.
    Dax { len: u64 },
}

impl WindowRequest {
    /// Makes the window at the lowest place from `lowest` on that overlaps none of `taken`.
    pub(crate) fn place_among(self, lowest: u64, taken: &[Range<u64>]) -> io::Result<Window> {
        let (len, alignment) = self.len_and_alignment();
        let mut start = lowest.next_multiple_of(alignment);
        loop {
            let range = start..check_room(start + len)?;
            let other = taken.iter().find(|it| it.start < range.end && range.start < it.end);
            match other.map(|it| it.end).or(arch::past_reserved(&range)) {
                Some(past) => start = past.next_multiple_of(alignment),
                None => return Window::new(range),
            }
        }
    }

    fn len_and_alignment(self) -> (u64, u64) {
        match self {
            Self::Pmem { len, .. } => (len.next_multiple_of(Pmem::ALIGNMENT), ALIGNMENT),
            Self::Dax { len } => (len, len.next_power_of_two().max(ALIGNMENT)),
        }
    }
}

pub(crate) struct Windows {
    /// Each request and its window, in the order of the requests.
    windows: Vec<(WindowRequest, Arc<Window>)>,
    /// The address of each large BAR of a passed-through device.
    pub(crate) device_bars: Vec<u64>,
    /// The span of the DAX windows and the large BARs.
    pub(crate) bars: Range<u64>,
}

impl Windows {
    pub(crate) fn place(
        ram: &[Range<u64>],
        requests: &[WindowRequest],
        large_bar_sizes: &[u64],
    ) -> io::Result<Self> {
        let start = ram.last().map_or(0, |range| range.end).max(arch::above_ram(0));
        let start = check_room(start)?.next_multiple_of(ALIGNMENT);
        let windows = Self::place_from(start, requests, large_bar_sizes)?;
        // All move together, since the PCI bus has one range for all large BARs.
        match arch::past_reserved(&(start..windows.bars.end)) {
            Some(start) => Self::place_from(start, requests, large_bar_sizes),
            None => Ok(windows),
        }
    }

    fn place_from(
        mut free: u64,
        requests: &[WindowRequest],
        large_bar_sizes: &[u64],
    ) -> io::Result<Self> {
        // pmem comes first, so that it lies outside the span of the BARs.
        let mut in_order: Vec<_> = requests.iter().copied().enumerate().collect();
        in_order.sort_by_key(|(_, request)| matches!(request, WindowRequest::Dax { .. }));
        let mut windows = BTreeMap::new();
        let mut first_bar = None;
        for (index, request) in in_order {
            let (len, alignment) = request.len_and_alignment();
            let start = match request {
                WindowRequest::Pmem { start: Some(start), .. } => check_room(start)?,
                _ => free.next_multiple_of(alignment),
            };
            free = free.max(check_room((start + len).next_multiple_of(alignment))?);
            if let WindowRequest::Dax { .. } = request {
                first_bar.get_or_insert(start);
            }
            windows.insert(index, (request, Arc::new(Window::new(start..start + len)?)));
        }
        let first_bar = first_bar.unwrap_or(free);
        let mut device_bars = Vec::new();
        for &size in large_bar_sizes {
            let address = free.next_multiple_of(size);
            device_bars.push(address);
            // Twice the room, since a guest that places the BARs anew may choose a worse order.
            free = check_room((address + 2 * size).next_multiple_of(ALIGNMENT))?;
        }
        Ok(Self { windows: windows.into_values().collect(), device_bars, bars: first_bar..free })
    }

    /// Whether `bar` counts as large, and so lies here and not below 4 GiB.
    pub(crate) fn holds(bar: &Bar) -> bool {
        bar.is_64_bit && bar.is_prefetchable
    }

    /// The window for the request with this index.
    pub(crate) fn get(&self, index: usize) -> &Arc<Window> {
        &self.windows[index].1
    }

    pub(crate) fn all(&self) -> Vec<Arc<Window>> {
        self.iter().map(|(_, window)| Arc::clone(window)).collect()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(WindowRequest, Arc<Window>)> {
        self.windows.iter()
    }
}

/// Returns `end`, if the processor can address all below it.
fn check_room(end: u64) -> io::Result<u64> {
    if end > arch::address_limit() {
        return Err(io::Error::other("this processor has too few address bits for them"));
    }
    Ok(end)
}
