//! iommufd's I/O address spaces, and the VFIO device cdev (Documentation/userspace-api/iommufd.rst).
//!
//! Opening a cdev claims nothing. Binding it to an iommufd claims the device's whole IOMMU group
//! and resets the device, and attaching it to an address space pins what is mapped there. The claim
//! lasts until the last descriptor or mapping of each bound device has gone.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use iommufd_bindings::{
    iommu_ioas_alloc, iommu_ioas_iova_ranges, iommu_ioas_map, iommu_ioas_unmap, iommu_iova_range,
    iommufd_ioas_map_flags_IOMMU_IOAS_MAP_FIXED_IOVA as MAP_FIXED_IOVA,
    iommufd_ioas_map_flags_IOMMU_IOAS_MAP_READABLE as MAP_READABLE,
    iommufd_ioas_map_flags_IOMMU_IOAS_MAP_WRITEABLE as MAP_WRITEABLE,
};
use turnstile_sys as sys;
use vfio_bindings::bindings::vfio::{vfio_device_attach_iommufd_pt, vfio_device_bind_iommufd};

use super::error::failed_to;
use super::ioctl::{self, argsz, call};
use super::{Error, IovaRanges, sysfs};

/// An I/O address space (IOAS), alone in its iommufd.
#[derive(Debug)]
pub(super) struct Ioas {
    iommufd: OwnedFd,
    id: u32,
    /// What the IOMMU reserves for the groups here. The kernel leaves that out only once their
    /// devices are attached, and the guest's memory map is needed sooner.
    reserved: Mutex<Vec<Range<u64>>>,
}

impl Ioas {
    pub(super) fn allocate(iommufd: OwnedFd) -> io::Result<Self> {
        let mut alloc =
            iommu_ioas_alloc { size: argsz::<iommu_ioas_alloc>(), ..Default::default() };
        // SAFETY: the call reads and updates `alloc`.
        unsafe { call(&iommufd, ioctl::IOAS_ALLOC, &raw mut alloc) }?;
        Ok(Self::adopt(iommufd, alloc.out_ioas_id))
    }

    pub(super) fn adopt(iommufd: OwnedFd, id: u32) -> Self {
        Self { iommufd, id, reserved: Mutex::default() }
    }

    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn reserve(&self, regions: Vec<Range<u64>>) {
        sys::lock(&self.reserved).extend(regions);
    }

    /// Claims the group of `cdev`, resets the device, and lets it reach this address space.
    pub(super) fn bind_and_attach(&self, cdev: BorrowedFd<'_>) -> Result<(), Error> {
        let mut bind = vfio_device_bind_iommufd {
            argsz: argsz::<vfio_device_bind_iommufd>(),
            iommufd: self.iommufd.as_raw_fd(),
            ..Default::default()
        };
        // SAFETY: the call reads and updates `bind`.
        let bound = ioctl::retry_open(|| unsafe { call(cdev, ioctl::DEVICE_BIND, &raw mut bind) });
        bound.map_err(explain_bind)?;

        let mut attach = vfio_device_attach_iommufd_pt {
            argsz: argsz::<vfio_device_attach_iommufd_pt>(),
            pt_id: self.id,
            ..Default::default()
        };
        // SAFETY: the call reads and updates `attach`.
        unsafe { call(cdev, ioctl::DEVICE_ATTACH, &raw mut attach) }
            .map_err(failed_to("attach it to its IOMMU"))?;
        Ok(())
    }

    pub(super) fn iova_ranges(&self) -> io::Result<IovaRanges> {
        let mut ranges: Vec<iommu_iova_range> = Vec::new();
        loop {
            let mut query = iommu_ioas_iova_ranges {
                size: argsz::<iommu_ioas_iova_ranges>(),
                ioas_id: self.id,
                num_iovas: u32::try_from(ranges.len()).map_err(io::Error::other)?,
                allowed_iovas: ranges.as_mut_ptr() as u64,
                ..Default::default()
            };
            // SAFETY: the call updates `query`, and fills no more than `num_iovas` of `ranges`.
            let answer = unsafe { call(self, ioctl::IOAS_IOVA_RANGES, &raw mut query) };
            ranges.resize(query.num_iovas as usize, iommu_iova_range::default());
            match answer {
                Ok(_) => break,
                // The kernel has said how many ranges there are, and now there is room for them.
                Err(error) if error.raw_os_error() == Some(libc::EMSGSIZE) => {}
                Err(error) => return Err(error),
            }
        }
        let mut valid = IovaRanges::new(ranges.iter().map(|range| range.start..=range.last));
        for region in sys::lock(&self.reserved).iter() {
            valid.remove(region);
        }
        Ok(valid)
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
        let mut map = iommu_ioas_map {
            size: argsz::<iommu_ioas_map>(),
            flags: MAP_FIXED_IOVA | MAP_READABLE | if writable { MAP_WRITEABLE } else { 0 },
            ioas_id: self.id,
            user_va: host as u64,
            length: range.end - range.start,
            iova: range.start,
            ..Default::default()
        };
        // SAFETY: the call reads and updates `map`, and the caller vouches for the memory.
        unsafe { call(self, ioctl::IOAS_MAP, &raw mut map) }.map(drop)
    }

    pub(super) fn unmap(&self, range: Range<u64>) -> io::Result<()> {
        let mut unmap = iommu_ioas_unmap {
            size: argsz::<iommu_ioas_unmap>(),
            ioas_id: self.id,
            iova: range.start,
            length: range.end - range.start,
        };
        // SAFETY: the call reads and updates `unmap`.
        unsafe { call(self, ioctl::IOAS_UNMAP, &raw mut unmap) }.map(drop)
    }
}

impl AsFd for Ioas {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.iommufd.as_fd()
    }
}

fn explain_bind(error: io::Error) -> Error {
    match error.raw_os_error() {
        // iommufd_device_bind gives this code for two causes.
        Some(libc::EPERM) if !sysfs::remaps_interrupts() => Error::NoInterruptRemapping,
        // In turn: another iommufd has a device of the group, the group's own file is open, and
        // the device is bound through another descriptor.
        Some(libc::EPERM | libc::EBUSY | libc::EINVAL) => Error::Busy,
        _ => Error::Io("open it", error),
    }
}
