//! The addresses that an IOMMU translates for a container (`VFIO_IOMMU_GET_INFO`).
//!
//! The addresses end at the IOMMU's width. Below that the kernel leaves out the range for interrupts,
//! AMD's HyperTransport range, and whatever the firmware has reserved for a device.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsFd;

use vfio_bindings::bindings::vfio::{
    VFIO_IOMMU_INFO_CAPS, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, vfio_info_cap_header,
    vfio_iommu_type1_info, vfio_iommu_type1_info_cap_iova_range,
};

use super::ioctl::{self, argsz, call};

const PAGE: u64 = 4096;

/// Whole pages that may be mapped for DMA, in ascending order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IovaRanges(Vec<Range<u64>>);

impl IovaRanges {
    pub(super) fn of(container: impl AsFd) -> io::Result<Self> {
        // The first answer says how much room the capabilities need.
        let head = get_info(&container, argsz::<vfio_iommu_type1_info>())?;
        let len = field(&head, offset_of!(vfio_iommu_type1_info, argsz));
        let info = get_info(&container, len.map_or(0, u32::from_ne_bytes))?;
        // Linux before 5.4 neither reports nor enforces any.
        let everything = || std::iter::once(0..u64::MAX).collect();
        Ok(Self(parse(&info).unwrap_or_else(everything)))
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

fn get_info(container: impl AsFd, len: u32) -> io::Result<Vec<u8>> {
    let len = len.max(argsz::<vfio_iommu_type1_info>());
    let mut info = len.to_ne_bytes().to_vec();
    info.resize(len as usize, 0);
    // SAFETY: the call fills no more of `info` than its first word says.
    unsafe { call(container, ioctl::IOMMU_GET_INFO, info.as_mut_ptr()) }?;
    Ok(info)
}

fn parse(info: &[u8]) -> Option<Vec<Range<u64>>> {
    type Capability = vfio_iommu_type1_info_cap_iova_range;
    let capability = find_capability(info)?;
    let count = u32::from_ne_bytes(field(capability, offset_of!(Capability, nr_iovas))?);
    let pairs = capability.get(offset_of!(Capability, iova_ranges)..)?.chunks_exact(16);
    let mut ranges = Vec::new();
    for pair in pairs.take(count as usize) {
        let first = u64::from_ne_bytes(field(pair, 0)?);
        let last = u64::from_ne_bytes(field(pair, 8)?);
        ranges.push(first.checked_next_multiple_of(PAGE)?..last.saturating_add(1) / PAGE * PAGE);
    }
    ranges.sort_by_key(|range| range.start);
    Some(ranges)
}

/// Returns the bytes from the capability with the ranges on.
fn find_capability(info: &[u8]) -> Option<&[u8]> {
    let word = |offset| field(info, offset).map(u32::from_ne_bytes);
    if word(offset_of!(vfio_iommu_type1_info, flags))? & VFIO_IOMMU_INFO_CAPS == 0 {
        return None;
    }
    let mut offset = word(offset_of!(vfio_iommu_type1_info, cap_offset))? as usize;
    while offset != 0 {
        let id = u16::from_ne_bytes(field(info, offset + offset_of!(vfio_info_cap_header, id))?);
        if u32::from(id) == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            return info.get(offset..);
        }
        offset = word(offset + offset_of!(vfio_info_cap_header, next))? as usize;
    }
    None
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
