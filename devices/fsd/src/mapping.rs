//! A shared mapping of a file.

use std::io;
use std::os::fd::AsFd;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const HUGE_PAGE: usize = 2 << 20;

pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping only owns the addresses, and hands out nothing but a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Lines the addresses up with the file's huge pages, so that one fault can map a whole one.
    pub fn new(file: impl AsFd, offset: u64, len: usize, access: ProtFlags) -> io::Result<Self> {
        let room = len.saturating_add(2 * HUGE_PAGE);
        let skew = usize::try_from(offset % HUGE_PAGE as u64).unwrap_or(0);
        // SAFETY: without MAP_FIXED nothing is replaced, and only the probe is unmapped.
        let start = unsafe {
            let free = mm::mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)?;
            mm::munmap(free, room)?;
            let hint = free.map_addr(|address| address.next_multiple_of(HUGE_PAGE) + skew);
            mm::mmap(hint, len, access, MapFlags::SHARED, file, offset)?
        };
        Ok(Self { start: start.cast(), len })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Asks for huge pages. A host that has none refuses, and the mapping works all the same.
    pub fn prefer_huge_pages(&self) {
        // SAFETY: the range is this mapping, and the advice changes no contents.
        let _ = unsafe { mm::madvise(self.start.cast(), self.len, Advice::LinuxHugepage) };
    }

    /// Faults the first page in, if it can. Unlike a load, this is harmless past the end of the file.
    pub fn touch(&self) {
        // SAFETY: the page is part of this mapping, and the advice changes no contents.
        let _ = unsafe { mm::madvise(self.start.cast(), 1, Advice::LinuxPopulateRead) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Unmapping a whole mapping cannot fail.
        // SAFETY: whoever uses the pointer keeps `self` alive.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
