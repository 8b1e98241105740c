//! Gives pages of the guest's RAM back to the host.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use vm_memory::{GuestAddress, VolatileSlice};

use super::{GuestRam, Span};
use crate::page_set::{PAGE_SIZE, PageSet};

/// Linux reports free pages in blocks of this many, or more.
const BLOCK_PAGES: usize = 512;

/// Each small range that is cut out of a snapshot's file adds two mappings to this process, of
/// which Linux allows 65,530.
const MAX_SMALL_REMAPS: usize = 4096;

/// The pages of a restored guest that are a private mapping of a snapshot's files. Dropping such a
/// page would bring the file's contents back, so it is replaced with fresh memory.
pub struct SnapshotPages {
    pages: PageSet,
    /// What the rest of the RAM was advised.
    advice: Vec<Advice>,
    small_remaps: AtomicUsize,
}

impl SnapshotPages {
    /// `advice` is given for the memory that replaces any of `pages`.
    pub fn new(pages: PageSet, advice: Vec<Advice>) -> Self {
        Self { pages, advice, small_remaps: AtomicUsize::new(0) }
    }

    /// # Safety
    ///
    /// `span` must be RAM that the caller keeps mapped.
    unsafe fn replace(&self, span: &Span) -> io::Result<()> {
        let len = span.byte_len();
        if span.pages.len() < BLOCK_PAGES
            && self.small_remaps.fetch_add(1, Ordering::Relaxed) >= MAX_SMALL_REMAPS
        {
            for offset in (0..len).step_by(PAGE_SIZE) {
                // SAFETY: the page lies in `span`, and is only ever accessed as volatile memory.
                unsafe { VolatileSlice::new(span.host.add(offset), PAGE_SIZE) }
                    .copy_from(&[0_u8; PAGE_SIZE]);
            }
            return Ok(());
        }
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range stays mapped, and Rust holds no reference into the guest's RAM.
        unsafe {
            mmap_anonymous(span.host.cast(), len, ProtFlags::READ | ProtFlags::WRITE, flags)?;
            for advice in &self.advice {
                // A host that refuses this advice has refused it for all of the RAM.
                let _ = madvise(span.host.cast(), len, *advice);
            }
        }
        self.pages.remove(span.pages.clone());
        Ok(())
    }
}

impl GuestRam {
    /// Says which pages map a snapshot, before the guest runs.
    pub fn set_snapshot_pages(&self, pages: SnapshotPages) {
        self.0.snapshot_pages.get_or_init(|| pages);
    }

    /// Whether a snapshot's file is behind `page`, or behind the guest's copy of it.
    pub fn maps_snapshot_at(&self, page: usize) -> bool {
        self.0.snapshot_pages.get().is_some_and(|snapshot| snapshot.pages.contains(page))
    }

    /// The pages that [`Self::discard`] has ever freed.
    pub fn discarded(&self) -> &PageSet {
        self.0.discarded.get_or_init(|| PageSet::new(self.page_count()))
    }

    /// Frees `len` bytes at `address`, which read as zeroes afterwards. They must be whole pages of
    /// RAM that is not pinned for DMA.
    pub fn discard(&self, address: GuestAddress, len: usize) -> io::Result<()> {
        let covered: usize = self.pages_at(address, len).map(|pages| pages.len()).sum();
        if !address.0.is_multiple_of(PAGE_SIZE as u64) || covered * PAGE_SIZE != len {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not whole pages of RAM"));
        }
        self.mark_dirty(address, len);
        // Unmapping a page of shared RAM would leave it in the file.
        let advice = if self.is_shared() { Advice::LinuxRemove } else { Advice::LinuxDontNeed };
        for span in self.pages_at(address, len).flat_map(|pages| self.spans(pages)) {
            self.discarded().insert(span.pages.clone());
            match self.0.snapshot_pages.get() {
                Some(snapshot) if snapshot.pages.intersects(span.pages.clone()) => {
                    // SAFETY: `self` keeps the span mapped.
                    unsafe { snapshot.replace(&span) }?;
                }
                // SAFETY: the span is RAM, into which Rust holds no reference.
                _ => unsafe { madvise(span.host.cast(), span.byte_len(), advice) }?,
            }
        }
        Ok(())
    }
}
