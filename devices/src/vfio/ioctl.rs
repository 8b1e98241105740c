//! The requests of VFIO and iommufd, from linux/vfio.h and linux/iommufd.h.
//!
//! They are made here, and not by the `vfio-ioctls` crate, because Turnstile adopts groups and
//! devices that another process has opened, and maps DMA on a thread of its own while the guest
//! boots. The sandbox must also know every request.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{io, thread};

use iommufd_bindings::{
    IOMMUFD_CMD_IOAS_ALLOC, IOMMUFD_CMD_IOAS_IOVA_RANGES, IOMMUFD_CMD_IOAS_MAP,
    IOMMUFD_CMD_IOAS_UNMAP, IOMMUFD_TYPE,
};
use libc::{Ioctl, c_int};
use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_TYPE};

const OPEN_TRIES: u32 = 100;
const OPEN_RETRY_INTERVAL: Duration = Duration::from_millis(10);

const fn request(number: u32) -> Ioctl {
    ((VFIO_TYPE as u32) << 8 | (VFIO_BASE + number)) as Ioctl
}

const fn iommufd_request(command: u32) -> Ioctl {
    ((IOMMUFD_TYPE as u32) << 8 | command) as Ioctl
}

pub(super) const SET_IOMMU: Ioctl = request(2);
pub(super) const GROUP_SET_CONTAINER: Ioctl = request(4);
pub(super) const GROUP_GET_DEVICE_FD: Ioctl = request(6);
pub(super) const DEVICE_GET_INFO: Ioctl = request(7);
pub(super) const DEVICE_GET_REGION_INFO: Ioctl = request(8);
pub(super) const DEVICE_SET_IRQS: Ioctl = request(10);
pub(super) const IOMMU_GET_INFO: Ioctl = request(12);
pub(super) const IOMMU_MAP_DMA: Ioctl = request(13);
pub(super) const IOMMU_UNMAP_DMA: Ioctl = request(14);
pub(super) const DEVICE_BIND: Ioctl = request(18);
pub(super) const DEVICE_ATTACH: Ioctl = request(19);

pub(super) const IOAS_ALLOC: Ioctl = iommufd_request(IOMMUFD_CMD_IOAS_ALLOC);
pub(super) const IOAS_IOVA_RANGES: Ioctl = iommufd_request(IOMMUFD_CMD_IOAS_IOVA_RANGES);
pub(super) const IOAS_MAP: Ioctl = iommufd_request(IOMMUFD_CMD_IOAS_MAP);
pub(super) const IOAS_UNMAP: Ioctl = iommufd_request(IOMMUFD_CMD_IOAS_UNMAP);

/// # Safety
///
/// `argument` must be what `request` takes.
pub(super) unsafe fn call<T>(fd: impl AsFd, request: Ioctl, argument: *mut T) -> io::Result<c_int> {
    // SAFETY: the caller vouches for the argument.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// Repeats a request that opens a device. Its reset fails while another thread holds the device's
/// lock, as a read of sysfs may.
pub(super) fn retry_open(mut open: impl FnMut() -> io::Result<c_int>) -> io::Result<c_int> {
    for _ in 1..OPEN_TRIES {
        match open() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(OPEN_RETRY_INTERVAL);
            }
            result => return result,
        }
    }
    open()
}

/// The `argsz` with which each of the structs begins.
#[expect(clippy::cast_possible_truncation, reason = "they have a few words")]
pub(super) const fn argsz<T>() -> u32 {
    size_of::<T>() as u32
}
