//! IOMMU groups and type 1 containers.
//!
//! Only this file knows of them. iommufd would replace it, with an address space for the container
//! and a device's own file for the group.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use vfio_bindings::bindings::vfio::*;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::error::failed_to;
use super::ioctl::{self, argsz, call};
use super::{Address, Device, Error, IovaRanges};
use crate::GuestRam;

/// The reset of an open fails while another thread holds the device's lock, as a read of sysfs may.
const OPEN_TRIES: u32 = 100;

/// The addresses that the devices of some groups can reach. Its pages are pinned until it closes.
#[derive(Debug)]
pub struct Container(OwnedFd);

/// Devices that the IOMMU cannot keep apart. One process at a time can have it.
#[derive(Debug)]
pub struct Group {
    fd: OwnedFd,
    container: Arc<Container>,
}

impl Container {
    /// The addresses that can be mapped. Each group that joins may take some away.
    pub fn iova_ranges(&self) -> io::Result<IovaRanges> {
        IovaRanges::of(self)
    }

    /// Lets devices reach `ram` at the guest's addresses, as far as those are among the
    /// [`Self::iova_ranges`]. The guest must be kept from using the rest.
    pub fn map_ram(&self, ram: &GuestRam) -> io::Result<()> {
        let valid = self.iova_ranges()?;
        for region in ram.iter() {
            let start = region.start_addr().0;
            for part in valid.within(&(start..start + region.len())) {
                let host = ram.get_host_address(GuestAddress(part.start));
                // SAFETY: a guest's RAM is only ever accessed as volatile.
                unsafe { self.map(part, host.map_err(io::Error::other)?, true) }?;
            }
        }
        Ok(())
    }

    /// Lets devices reach the memory at `host` as `range`.
    ///
    /// # Safety
    ///
    /// If it is writable, nothing may rely on its contents from now on.
    pub unsafe fn map(&self, range: Range<u64>, host: *mut u8, writable: bool) -> io::Result<()> {
        let mut map = vfio_iommu_type1_dma_map {
            argsz: argsz::<vfio_iommu_type1_dma_map>(),
            flags: VFIO_DMA_MAP_FLAG_READ | if writable { VFIO_DMA_MAP_FLAG_WRITE } else { 0 },
            vaddr: host as u64,
            iova: range.start,
            size: range.end - range.start,
        };
        // SAFETY: the call reads `map`, and the caller vouches for the memory.
        match unsafe { call(self, ioctl::IOMMU_MAP_DMA, &raw mut map) } {
            // Writes by DMA would go unnoticed by a file system that writes pages back.
            Err(error) if writable && error.raw_os_error() == Some(libc::EFAULT) => {
                Err(io::Error::other(
                    "the kernel lets no device write to a file on a disk; put a pmem image on \
                     tmpfs, or add `,ro` to it",
                ))
            }
            result => result.map(drop),
        }
    }

    /// Undoes the mappings within `range`.
    pub fn unmap(&self, range: Range<u64>) -> io::Result<()> {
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

impl Group {
    /// Takes the group with this number. It joins `container` if their IOMMUs allow that, and
    /// otherwise gets a new one.
    pub fn open(number: u32, container: Option<&Arc<Container>>) -> Result<Self, Error> {
        let fd = open(format!("/dev/vfio/{number}"))?;
        log::debug!("opened IOMMU group {number}");
        let join = |container: &Container| {
            let mut raw = container.0.as_raw_fd();
            // SAFETY: the call reads one descriptor's number.
            unsafe { call(&fd, ioctl::GROUP_SET_CONTAINER, &raw mut raw) }
        };
        if let Some(container) = container.filter(|container| join(container).is_ok()) {
            return Ok(Self { fd, container: Arc::clone(container) });
        }
        let container = Container(open("/dev/vfio/vfio".into())?);
        join(&container).map_err(failed_to("put its group in a container"))?;
        let kind = ptr::without_provenance_mut::<()>(VFIO_TYPE1v2_IOMMU as usize);
        // SAFETY: the argument is a plain number.
        unsafe { call(&container, ioctl::SET_IOMMU, kind) }.map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EPERM) => Error::NoInterruptRemapping,
                _ => Error::Io("set up its IOMMU, which takes vfio_iommu_type1", error),
            }
        })?;
        Ok(Self { fd, container: Arc::new(container) })
    }

    /// Wraps a group that another process has opened.
    pub fn adopt(fd: OwnedFd, container: OwnedFd) -> Self {
        Self { fd, container: Arc::new(Container(container)) }
    }

    /// The group's container.
    pub fn container(&self) -> &Arc<Container> {
        &self.container
    }

    /// Opens a device of the group. The kernel tries to reset it, which takes about 100 ms, and does
    /// so again when it is closed, however this process ends.
    pub fn open_device(&self, address: Address) -> Result<Device, Error> {
        let open = || {
            let name = CString::new(address.to_string())?;
            // SAFETY: the call reads a C string, and returns a descriptor that nothing else owns.
            unsafe {
                call(self, ioctl::GROUP_GET_DEVICE_FD, name.as_ptr().cast_mut())
                    .map(|fd| OwnedFd::from_raw_fd(fd))
            }
        };
        log::debug!("{address}: opening the device, which resets it");
        let mut opened = open();
        for _ in 1..OPEN_TRIES {
            if !opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                break;
            }
            thread::sleep(Duration::from_millis(10));
            opened = open();
        }
        opened.and_then(Device::adopt).map_err(failed_to("open it"))
    }
}

fn open(path: String) -> Result<OwnedFd, Error> {
    let opened = File::options().read(true).write(true).open(&path);
    opened.map(OwnedFd::from).map_err(|error| match error.kind() {
        io::ErrorKind::ResourceBusy => Error::Busy,
        io::ErrorKind::PermissionDenied => Error::Denied(path),
        _ => Error::Io("open its files in /dev/vfio", error),
    })
}

impl AsFd for Container {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Group {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
