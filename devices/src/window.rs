//! Guest addresses beyond RAM, behind which files are mapped: a DAX window, or pmem.
//!
//! A page here may be unmapped, read-only or past the end of its file at any moment, so this
//! process never loads from one or stores to one. Only KVM and system calls do, which fail where
//! the processor would fault.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rustix::fs::{FileType, fstat, fstatfs};
use rustix::io::Errno;
use rustix::mm::{
    Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap, mmap_anonymous, mremap_fixed, munmap,
};
use vm_memory::{GuestAddress, MmapRegion};

use crate::fault::{self, Intent};

const PAGE: u64 = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// Has KVM map a range of guest addresses before the guest touches it.
pub type Prefault = Box<dyn Fn(Range<u64>) + Send + Sync>;

/// A range of guest addresses, and the host's addresses that stand for it.
#[derive(Debug)]
pub struct Window {
    guest: Range<u64>,
    reservation: MmapRegion,
}

impl Window {
    /// An empty window. It lies on a huge page's boundary, so that KVM can map those whole.
    pub fn new(guest: Range<u64>) -> io::Result<Self> {
        let len = usize::try_from(guest.end - guest.start).map_err(io::Error::other)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let reservation = MmapRegion::build(None, len + HUGE_PAGE, libc::PROT_NONE, flags)
            .map_err(io::Error::other)?;
        Ok(Self { guest, reservation })
    }

    /// Where the guest sees the window.
    pub fn guest_range(&self) -> Range<u64> {
        self.guest.clone()
    }

    /// Where the window starts in this process.
    pub fn host_start(&self) -> *mut u8 {
        self.reservation.as_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE))
    }

    /// The host's address for `len` bytes at `address`, if they lie within the window.
    pub fn translate(&self, address: GuestAddress, len: usize) -> Option<*mut u8> {
        if address.0.checked_add(len as u64)? > self.guest.end {
            return None;
        }
        let offset = address.0.checked_sub(self.guest.start)?;
        Some(self.host_start().wrapping_add(offset.try_into().ok()?))
    }

    /// Puts `file`, from `file_offset` on, behind `len` bytes at `offset` into the window.
    pub fn map(
        &self,
        offset: u64,
        len: u64,
        file: BorrowedFd<'_>,
        file_offset: u64,
        access: Access,
    ) -> io::Result<()> {
        let (start, bytes) = self.locate(offset, len)?;
        check_backing(file)?;
        // Mapped elsewhere and then moved: a MAP_FIXED that fails leaves a hole, which the kernel
        // could fill with other memory of ours.
        // SAFETY: the new mapping is ours alone, and its destination is within the reservation, into
        // which no reference exists. Populating changes no contents.
        unsafe {
            let fresh =
                mmap(null_mut(), bytes, access.protection(), MapFlags::SHARED, file, file_offset)?;
            if let Err(error) =
                mremap_fixed(fresh, bytes, bytes, MremapFlags::MAYMOVE, start.cast())
            {
                // Unmapping a whole mapping cannot fail.
                let _ = munmap(fresh, bytes);
                return self.unmap(offset, len).and(Err(error.into()));
            }
            if access.populate {
                // This fails at the end of the file, having read in all before it.
                let _ = fault::populate(start, bytes, Intent::Read);
            }
        }
        Ok(())
    }

    /// Takes the host's page faults for a range. This stops at a page that has nothing behind it.
    pub(crate) fn populate(&self, offset: u64, len: u64, intent: Intent) -> io::Result<()> {
        let (start, bytes) = self.locate(offset, len)?;
        // SAFETY: the range is within the reservation, into which no reference exists.
        Ok(unsafe { fault::populate(start, bytes, intent) }?)
    }

    /// Asks for huge pages behind a range, or for small ones, until it is mapped anew.
    pub(crate) fn prefer_huge_pages(&self, offset: u64, len: u64, huge: bool) -> io::Result<()> {
        let (start, bytes) = self.locate(offset, len)?;
        let advice = if huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: the range is within the reservation, and the advice changes no contents.
        match unsafe { madvise(start.cast(), bytes, advice) } {
            // A kernel without huge pages knows neither advice.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Makes a range inaccessible again.
    pub fn unmap(&self, offset: u64, len: u64) -> io::Result<()> {
        self.map_anonymous(offset, len, ProtFlags::empty())
    }

    /// Puts zeroes that belong to no file behind a range.
    pub fn pad(&self, offset: u64, len: u64, access: Access) -> io::Result<()> {
        self.map_anonymous(offset, len, access.protection())
    }

    fn map_anonymous(&self, offset: u64, len: u64, protection: ProtFlags) -> io::Result<()> {
        let (start, bytes) = self.locate(offset, len)?;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is within the reservation, into which no reference exists.
        Ok(unsafe { mmap_anonymous(start.cast(), bytes, protection, flags) }.map(drop)?)
    }

    /// Accepts whole pages within the window, and nothing else.
    fn locate(&self, offset: u64, len: u64) -> io::Result<(*mut u8, usize)> {
        let invalid = || io::Error::from_raw_os_error(libc::EINVAL);
        if len == 0 || !(offset | len).is_multiple_of(PAGE) {
            return Err(invalid());
        }
        let bytes = usize::try_from(len).map_err(|_| invalid())?;
        let address = self.guest.start.checked_add(offset).ok_or_else(invalid)?;
        Ok((self.translate(GuestAddress(address), bytes).ok_or_else(invalid)?, bytes))
    }
}

/// A device may map anything, and hugetlbfs rounds a length up, past the range that was checked.
fn check_backing(file: BorrowedFd<'_>) -> io::Result<()> {
    let kind = FileType::from_raw_mode(fstat(file)?.st_mode);
    let is_plain = matches!(kind, FileType::RegularFile | FileType::BlockDevice)
        && fstatfs(file)?.f_type != libc::HUGETLBFS_MAGIC;
    if is_plain { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ENODEV)) }
}

/// How a range is mapped.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Whether the guest may write.
    pub writable: bool,
    /// Whether its pages are read in at once.
    pub populate: bool,
}

impl Access {
    fn protection(self) -> ProtFlags {
        if self.writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn only_whole_pages_within_the_window_can_be_mapped() {
        let window = Window::new(1 << 32..(1 << 32) + 4 * PAGE).unwrap();
        let file = tempfile::tempfile().unwrap();
        let map = |(offset, len)| {
            window
                .map(offset, len, file.as_fd(), 0, Access { writable: true, populate: true })
                .is_ok()
        };
        assert_eq!([(0, 4 * PAGE), (3 * PAGE, PAGE)].map(map), [true; 2]);
        let top = PAGE.wrapping_neg();
        for range in [
            (0, 0),
            (1, PAGE),
            (0, 1),
            (3 * PAGE, 2 * PAGE),
            (4 * PAGE, PAGE),
            (top, PAGE),
            (PAGE, top),
            (top, 2 * PAGE),
        ] {
            assert!(!map(range) && window.unmap(range.0, range.1).is_err(), "{range:x?}");
        }
    }

    #[test]
    fn neither_a_device_nor_huge_pages_can_be_mapped() {
        use rustix::fs::{MemfdFlags, memfd_create};
        let huge = memfd_create("huge", MemfdFlags::HUGETLB).unwrap();
        let window = Window::new(0..PAGE).unwrap();
        for file in [huge, std::fs::File::open("/dev/zero").unwrap().into()] {
            let error = window
                .map(0, PAGE, file.as_fd(), 0, Access { writable: false, populate: false })
                .unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::ENODEV));
        }
    }
}
