//! VFIO's older interface: a file for each IOMMU group, and the type 1 container that groups join.

use std::ffi::CString;
use std::mem::offset_of;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use vfio_bindings::bindings::vfio::*;

use super::error::failed_to;
use super::ioctl::{self, argsz, call};
use super::{Address, Error, IovaRanges};

/// An open `/dev/vfio/vfio`.
#[derive(Debug)]
pub(super) struct Type1Container(pub(super) OwnedFd);

impl Type1Container {
    /// Makes a container of a newly opened file, with `group` as its first member.
    pub(super) fn set_up(fd: OwnedFd, group: BorrowedFd<'_>) -> Result<Self, Error> {
        let container = Self(fd);
        container.add_group(group).map_err(failed_to("put its group in a container"))?;
        let kind = ptr::without_provenance_mut::<()>(VFIO_TYPE1v2_IOMMU as usize);
        // SAFETY: the argument is a plain number.
        match unsafe { call(&container, ioctl::SET_IOMMU, kind) } {
            Ok(_) => Ok(container),
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                Err(Error::NoInterruptRemapping)
            }
            Err(error) => Err(Error::Io("set up its IOMMU, which takes vfio_iommu_type1", error)),
        }
    }

    pub(super) fn add_group(&self, group: BorrowedFd<'_>) -> io::Result<()> {
        let mut container = self.0.as_raw_fd();
        // SAFETY: the call reads one descriptor's number.
        unsafe { call(group, ioctl::GROUP_SET_CONTAINER, &raw mut container) }.map(drop)
    }

    pub(super) fn iova_ranges(&self) -> io::Result<IovaRanges> {
        // The first answer says how much room the capabilities need.
        let head = get_info(self, argsz::<vfio_iommu_type1_info>())?;
        let len = field(&head, offset_of!(vfio_iommu_type1_info, argsz));
        let info = get_info(self, len.map_or(0, u32::from_ne_bytes))?;
        match parse_iova_ranges(&info) {
            Some(ranges) => Ok(IovaRanges::new(ranges)),
            // Linux before 5.4 neither reports nor enforces any.
            None => Ok(IovaRanges::new([0..=u64::MAX])),
        }
    }

    /// # Safety
    ///
    /// As for [`Container::map`](super::Container::map).
    pub(super) unsafe fn map(
        &self,
        range: Range<u64>,
        host: *mut u8,
        writable: bool,
    ) -> io::Result<()> {
        let mut map = vfio_iommu_type1_dma_map {
            argsz: argsz::<vfio_iommu_type1_dma_map>(),
            flags: VFIO_DMA_MAP_FLAG_READ | if writable { VFIO_DMA_MAP_FLAG_WRITE } else { 0 },
            vaddr: host as u64,
            iova: range.start,
            size: range.end - range.start,
        };
        // SAFETY: the call reads `map`, and the caller vouches for the memory.
        unsafe { call(self, ioctl::IOMMU_MAP_DMA, &raw mut map) }.map(drop)
    }

    pub(super) fn unmap(&self, range: Range<u64>) -> io::Result<()> {
        let mut unmap = vfio_iommu_type1_dma_unmap {
            argsz: argsz::<vfio_iommu_type1_dma_unmap>(),
            iova: range.start,
            size: range.end - range.start,
            ..Default::default()
        };
        // SAFETY: the call reads and updates `unmap`.
        unsafe { call(self, ioctl::IOMMU_UNMAP_DMA, &raw mut unmap) }.map(drop)
    }
}

impl AsFd for Type1Container {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Opens a device of `group`, which resets it.
pub(super) fn open_device(group: BorrowedFd<'_>, address: Address) -> io::Result<OwnedFd> {
    let name = CString::new(address.to_string())?;
    // SAFETY: the call reads a C string.
    let open = || unsafe { call(group, ioctl::GROUP_GET_DEVICE_FD, name.as_ptr().cast_mut()) };
    let fd = ioctl::retry_open(open)?;
    // SAFETY: nothing else owns the new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn get_info(container: impl AsFd, len: u32) -> io::Result<Vec<u8>> {
    let len = len.max(argsz::<vfio_iommu_type1_info>());
    let mut info = len.to_ne_bytes().to_vec();
    info.resize(len as usize, 0);
    // SAFETY: the call fills no more of `info` than its first word says.
    unsafe { call(container, ioctl::IOMMU_GET_INFO, info.as_mut_ptr()) }?;
    Ok(info)
}

fn parse_iova_ranges(info: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    type Capability = vfio_iommu_type1_info_cap_iova_range;
    let capability = find_capability(info)?;
    let count = u32::from_ne_bytes(field(capability, offset_of!(Capability, nr_iovas))?);
    let pairs = capability.get(offset_of!(Capability, iova_ranges)..)?.chunks_exact(16);
    let mut ranges = Vec::new();
    for pair in pairs.take(count as usize) {
        let first = u64::from_ne_bytes(field(pair, 0)?);
        let last = u64::from_ne_bytes(field(pair, 8)?);
        ranges.push(first..=last);
    }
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
