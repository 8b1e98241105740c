//! The memory behind a connection's two ring buffers. Only the pages that hold data are resident.

use std::ffi::c_void;
use std::io;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// The size of each of a connection's two buffers.
///
/// Both are the largest window of some scale. smoltcp takes the window in its own SYN to be scaled,
/// so with any other size it would accept more than its buffer holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BufferSize {
    Small = 0xffff,
    Large = 0xffff << 3,
}

pub(super) struct Buffers {
    start: *mut c_void,
    len: usize,
}

impl Buffers {
    /// Returns the mapping, and its two halves.
    ///
    /// # Safety
    ///
    /// The halves must not be used once the mapping is dropped.
    pub unsafe fn new(size: BufferSize) -> io::Result<(Self, [&'static mut [u8]; 2])> {
        let len = 2 * size as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing else refers to these zeroed bytes.
        unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
            // This fails only on a kernel that has no huge pages to waste.
            let _ = madvise(start, len, Advice::LinuxNoHugepage);
            let bytes = std::slice::from_raw_parts_mut(start.cast::<u8>(), len);
            Ok((Self { start, len }, bytes.split_at_mut(size as usize).into()))
        }
    }

    /// Gives the pages back, and so zeroes them. The buffers must hold nothing.
    pub fn release(&mut self) {
        // SAFETY: the range is this mapping, which stays valid, and whose bytes nobody awaits.
        if let Err(error) = unsafe { madvise(self.start, self.len, Advice::LinuxDontNeed) } {
            log::debug!("cannot release a connection's buffers: {error}");
        }
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        // SAFETY: the caller of `new` has promised that the halves are no longer used.
        if let Err(error) = unsafe { munmap(self.start, self.len) } {
            log::debug!("cannot unmap a connection's buffers: {error}");
        }
    }
}
