//! The addresses that devices can reach by DMA, whichever of the kernel's interfaces holds them.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::mm::{Advice, madvise};
use rustix::thread::UnshareFlags;
use turnstile_sys::in_forked_child;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::iommufd::Ioas;
use super::type1::Type1Container;
use super::{Interface, IovaRanges};
use crate::GuestRam;

/// The addresses that the devices of some groups can reach. Its pages are pinned while it has any.
#[derive(Debug)]
pub struct Container(pub(super) Backend);

#[derive(Debug)]
pub(super) enum Backend {
    Iommufd(Ioas),
    Type1(Type1Container),
}

impl Container {
    /// The kernel's interface that the container belongs to.
    pub fn interface(&self) -> Interface {
        match self.0 {
            Backend::Iommufd(_) => Interface::Iommufd,
            Backend::Type1(_) => Interface::Type1,
        }
    }

    /// Under iommufd, the ID of the address space within the container's file.
    pub fn ioas_id(&self) -> Option<u32> {
        match &self.0 {
            Backend::Iommufd(ioas) => Some(ioas.id()),
            Backend::Type1(_) => None,
        }
    }

    /// The addresses that can be mapped. Each group that joins may take some away. iommufd learns
    /// the IOMMU's width only when a device is opened.
    pub fn iova_ranges(&self) -> io::Result<IovaRanges> {
        match &self.0 {
            Backend::Iommufd(ioas) => ioas.iova_ranges(),
            Backend::Type1(container) => container.iova_ranges(),
        }
    }

    /// Lets devices reach `ram` at the guest's addresses, as far as those are among the
    /// [`Self::iova_ranges`]. The guest must be kept from using the rest.
    pub fn map_ram(&self, ram: &GuestRam) -> io::Result<()> {
        for (part, host) in self.reachable_parts(ram)? {
            // SAFETY: a guest's RAM is only ever accessed as volatile.
            unsafe { self.map(part, host, true) }?;
        }
        Ok(())
    }

    /// Maps `ram`, which must be shared memory, in a container that another process will get.
    ///
    /// The kernel remembers the address space and the addresses of a mapping, and pins through them
    /// again when a device is attached anew. The other process could thereby reach whatever this
    /// one has at those addresses by then. So a child makes the mappings, and its address space
    /// ends with it.
    pub fn map_ram_to_lend(&self, ram: &GuestRam) -> io::Result<()> {
        for (part, host) in self.reachable_parts(ram)? {
            let len = usize::try_from(part.end - part.start).map_err(io::Error::other)?;
            // SAFETY: the advice changes no contents.
            unsafe { madvise(host.cast(), len, Advice::LinuxDoFork) }?;
            // SAFETY: a guest's RAM is only ever accessed as volatile.
            let map = || unsafe { self.request_mapping(part, host, true) };
            // SAFETY: `map` makes one system call.
            unsafe { in_forked_child(UnshareFlags::empty(), map) }
                .map_err(|error| self.explain(error, true))?;
        }
        Ok(())
    }

    /// The parts of `ram` that can be mapped, each with its address in this process.
    fn reachable_parts(&self, ram: &GuestRam) -> io::Result<Vec<(Range<u64>, *mut u8)>> {
        let valid = self.iova_ranges()?;
        let mut parts = Vec::new();
        for region in ram.iter() {
            let start = region.start_addr().0;
            for part in valid.within(&(start..start + region.len())) {
                let host = ram.get_host_address(GuestAddress(part.start));
                parts.push((part, host.map_err(io::Error::other)?));
            }
        }
        Ok(parts)
    }

    /// Lets devices reach the memory at `host` as `range`. Under iommufd a device should be open
    /// by then: otherwise the pinning, and any failure of it, is left to the opening.
    ///
    /// # Safety
    ///
    /// If the memory is writable, nothing may rely on its contents from now on. It must stay mapped
    /// in this process for as long as devices are opened in the container.
    pub unsafe fn map(&self, range: Range<u64>, host: *mut u8, writable: bool) -> io::Result<()> {
        // SAFETY: the caller vouches for the memory.
        let mapped = unsafe { self.request_mapping(range, host, writable) };
        mapped.map_err(|error| self.explain(error, writable))
    }

    /// Makes the system call, and allocates nothing.
    ///
    /// # Safety
    ///
    /// As for [`Self::map`].
    unsafe fn request_mapping(
        &self,
        range: Range<u64>,
        host: *mut u8,
        writable: bool,
    ) -> io::Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match &self.0 {
                Backend::Iommufd(ioas) => ioas.map(range, host, writable),
                Backend::Type1(container) => container.map(range, host, writable),
            }
        }
    }

    fn explain(&self, error: io::Error, writable: bool) -> io::Error {
        match error.raw_os_error() {
            // Writes by DMA would go unnoticed by a file system that writes pages back.
            Some(libc::EFAULT) if writable => io::Error::other(
                "the kernel lets no device write to a file on a disk; put a pmem image on tmpfs, \
                 or add `,ro` to it",
            ),
            // No file shows a user's total, so it cannot be checked beforehand.
            Some(libc::ENOMEM) if self.interface() == Interface::Iommufd => io::Error::other(
                "the host is out of memory, or this user of RLIMIT_MEMLOCK: iommufd counts what all \
                 of a user's VMs have pinned; raise it to their sum with `ulimit -l`, or with \
                 `LimitMEMLOCK=` under systemd",
            ),
            _ => error,
        }
    }

    /// Undoes the mappings within `range`.
    pub fn unmap(&self, range: Range<u64>) -> io::Result<()> {
        match &self.0 {
            Backend::Iommufd(ioas) => ioas.unmap(range),
            Backend::Type1(container) => container.unmap(range),
        }
    }
}

impl AsFd for Container {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Backend::Iommufd(ioas) => ioas.as_fd(),
            Backend::Type1(container) => container.as_fd(),
        }
    }
}
