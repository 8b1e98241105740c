//! The bitmap in which a server notes the pages that it writes (vhost-user's "Migration").

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{MemfdFlags, SealFlags};
use vhost::VhostUserDirtyLogRegion;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, MmapRegion};

use crate::GuestRam;
use crate::page_set::PAGE_SIZE;

/// How much of the guest's addresses one word of the bitmap stands for.
const BYTES_PER_WORD: u64 = u64::BITS as u64 * PAGE_SIZE as u64;

/// Has a bit for each page of the guest's addresses, up to the end of its RAM.
pub(super) struct DirtyLog {
    mapping: MmapRegion,
    region: VhostUserDirtyLogRegion,
    /// Whether the server has been given the bitmap.
    pub(super) is_in_use: bool,
}

impl DirtyLog {
    /// The bitmap takes no memory until it is used.
    pub(super) fn new(memory: &GuestRam) -> io::Result<Self> {
        let len = (memory.last_addr().0 / BYTES_PER_WORD + 1) * size_of::<u64>() as u64;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("dirty-log", flags)?);
        file.set_len(len)?;
        // A server that could shrink the file would crash this process.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let region = VhostUserDirtyLogRegion {
            mmap_size: len,
            mmap_offset: 0,
            mmap_handle: file.as_raw_fd(),
        };
        let len = usize::try_from(len).map_err(io::Error::other)?;
        let mapping = MmapRegion::from_file(FileOffset::new(file, 0), len);
        Ok(Self { mapping: mapping.map_err(io::Error::other)?, region, is_in_use: false })
    }

    pub(super) fn region(&self) -> VhostUserDirtyLogRegion {
        self.region
    }

    /// Moves the server's marks into the log of `memory`.
    pub(super) fn drain_into(&self, memory: &GuestRam) {
        if !self.is_in_use {
            return;
        }
        let len = self.mapping.size() / size_of::<u64>();
        // SAFETY: the mapping is aligned and this long, and any bits are a valid atomic.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().cast(), len) };
        for (index, word) in (0..).zip(words).filter(|(_, word)| word.load(Relaxed) != 0) {
            let mut bits = word.swap(0, Relaxed);
            while bits != 0 {
                let offset = u64::from(bits.trailing_zeros()) * PAGE_SIZE as u64;
                memory.mark_dirty(GuestAddress(index * BYTES_PER_WORD + offset), PAGE_SIZE);
                bits &= bits - 1;
            }
        }
    }
}
