//! Where a device's BARs are, and which of their pages the guest reaches directly.
//!
//! A BAR is mapped when bus mastering goes on, or at the first access to it. A guest that sizes its
//! BARs turns them off and on a dozen times before, and each change to KVM's memory waits for a
//! grace period.

use std::ops::Range;
use std::sync::Arc;

use vm_memory::MmapRegion;

use super::view::View;
use crate::bus::Space;
use crate::pci::MappedBar;
use crate::pci::config::{BAR_64_BIT, BAR_PREFETCHABLE, bar_offset};
use crate::vfio::{Bar, Device, DirectAccess};

const PAGE: u64 = 4096;

/// Part of one BAR.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub(super) bar: u8,
    pub(super) offsets: Range<u64>,
}

struct Area {
    bar: u8,
    offset: u64,
    mapping: MmapRegion,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Untried,
    At(u64),
    /// The guest has put something else there too.
    Refused,
}

pub(super) struct Bars {
    bars: Vec<Bar>,
    decoded: Vec<MappedBar>,
    areas: Vec<Area>,
    access: Arc<dyn DirectAccess>,
}

impl Bars {
    /// Each BAR starts at the address beside it. The pages that hold `trapped` are never mapped.
    pub(super) fn new(
        placed: &[(Bar, u64)],
        trapped: &[Span],
        device: &Device,
        view: &mut View,
        access: Arc<dyn DirectAccess>,
    ) -> Self {
        let mut areas = Vec::new();
        for (bar, address) in placed {
            let flag = |is_set, flag| if is_set { flag } else { 0 };
            let flags =
                flag(bar.is_64_bit, BAR_64_BIT) | flag(bar.is_prefetchable, BAR_PREFETCHABLE);
            // The low bits stay fixed, which is how the guest learns the size (PCI 3.0, 6.2.5.1).
            let value = (address | flags).to_le_bytes();
            let writable = (!(bar.size - 1)).to_le_bytes();
            view.keep(
                bar_offset(bar.index),
                &value[..if bar.is_64_bit { 8 } else { 4 }],
                &writable,
            );

            let holes = trapped.iter().filter(|span| span.bar == bar.index);
            let holes = holes.map(|span| span.offsets.clone()).collect();
            areas.extend(pages_around(bar.size, holes).into_iter().filter_map(|pages| {
                let mapping = device.map(bar.index, &pages)?;
                Some(Area { bar: bar.index, offset: pages.start, mapping, state: State::Untried })
            }));
        }
        Self {
            bars: placed.iter().map(|(bar, _)| *bar).collect(),
            decoded: Vec::new(),
            areas,
            access,
        }
    }

    pub(super) fn decoded(&self) -> &[MappedBar] {
        &self.decoded
    }

    /// Takes note of where the guest has put the BARs, and whether the device answers there.
    pub(super) fn sync(&mut self, view: &View, is_decoding: bool) {
        let place = |bar: &Bar| {
            let value = u64::from_le_bytes(view.get(bar_offset(bar.index)));
            let start =
                value & !(bar.size - 1) & if bar.is_64_bit { u64::MAX } else { u32::MAX.into() };
            let range = start..start.checked_add(bar.size)?;
            Some(MappedBar { index: bar.index, space: Space::Memory, range })
        };
        let decoded =
            if is_decoding { self.bars.iter().filter_map(place).collect() } else { Vec::new() };
        if self.decoded != decoded {
            self.unmap_all();
            self.decoded = decoded;
        }
    }

    /// Maps every BAR, for a driver whose first access may be by an instruction that KVM cannot emulate.
    pub(super) fn map_all(&mut self) {
        for bar in 0..6 {
            self.map(bar);
        }
    }

    /// The guest has come to `bar`, so its next access should not exit.
    pub(super) fn map(&mut self, bar: u8) {
        let Some(place) = self.decoded.iter().find(|place| place.index == bar) else { return };
        for area in self.areas.iter_mut().filter(|it| it.bar == bar && it.state == State::Untried) {
            let start = place.range.start + area.offset;
            let range = start..start + area.mapping.size() as u64;
            // SAFETY: `unmap_all` comes before the mapping is dropped.
            let mapped = unsafe { self.access.map(range, area.mapping.as_ptr()) };
            area.state = mapped.map_or(State::Refused, |()| State::At(start));
        }
    }

    fn unmap_all(&mut self) {
        for mut area in std::mem::take(&mut self.areas) {
            match std::mem::replace(&mut area.state, State::Untried) {
                // Whatever came to have these addresses would be open to the guest.
                State::At(start) if self.access.unmap(start).is_err() => std::mem::forget(area),
                _ => self.areas.push(area),
            }
        }
    }
}

impl Drop for Bars {
    fn drop(&mut self) {
        self.unmap_all();
    }
}

/// The whole pages of `size` bytes that touch none of the holes.
fn pages_around(size: u64, mut holes: Vec<Range<u64>>) -> Vec<Range<u64>> {
    holes.push(size..size);
    holes.sort_by_key(|hole| hole.start);
    let mut pages = Vec::new();
    let mut start = 0;
    for hole in holes {
        let end = hole.start.min(size) / PAGE * PAGE;
        if start < end {
            pages.push(start..end);
        }
        start = start.max(hole.end.next_multiple_of(PAGE));
    }
    pages
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init, reason = "these are lists of ranges")]
mod tests {
    use super::*;

    #[test]
    fn only_the_pages_of_the_table_and_the_pending_bits_are_left_out() {
        assert_eq!(pages_around(0x8000, vec![]), [0..0x8000]);
        assert_eq!(pages_around(0x8000, vec![0x2ff0..0x3010]), [0..0x2000, 0x4000..0x8000]);
        assert_eq!(pages_around(0x4000, vec![0x2800..0x2808, 0..0x2010]), [0x3000..0x4000]);
        assert_eq!(pages_around(0x2000, vec![0x9000..0x9010]), [0..0x2000]);
        assert_eq!(pages_around(0x100, vec![]), []);
    }
}
