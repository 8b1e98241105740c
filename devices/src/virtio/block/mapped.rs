//! `engine=mmap`: reads that are copied from a mapping of the image, with no system call.
//!
//! A copy only ever succeeds or declines. A declined read goes the usual way, which finds the error.

use std::ptr::null_mut;
use std::time::Duration;

use rustix::fs::fstatfs;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use turnstile_sys::ThreadUsage;

use super::{Image, sigbus};
use crate::virtio::Buffers;

const PAGE_BYTES: usize = 4096;

/// Beside a longer copy a system call costs nothing.
const MAX_READ: usize = 256 << 10;

/// What one page table maps.
const SPAN_BYTES: usize = 2 << 20;

/// A queue maps 4 GiB at most, with 8 MiB of page tables and at worst as much again above them.
const MAX_SPANS: usize = 2048;

/// After so many reads beyond those spans the mapping is made anew, to follow the guest. That takes
/// milliseconds, and so must be rare.
const REFUSALS_BEFORE_RENEWAL: u32 = 1 << 22;

/// The number of cached reads in a row after which the mapping is used.
const WARM_STREAK: u32 = 128;

/// Only after a slower copy is the kernel asked whether a page had to be read.
const SLOW_COPY: Duration = Duration::from_micros(20);

/// One queue's mapping, and whether it is in use.
pub(super) struct Mapped {
    view: Option<View>,
    streak: u32,
    refusals: u32,
    major_faults: i64,
}

struct View {
    start: *const u8,
    len: usize,
    /// A bit for each span that has a page table.
    touched: Vec<u64>,
    spans: usize,
}

// SAFETY: the view owns the mapping, which any thread may read.
unsafe impl Send for View {}

impl Mapped {
    /// Whether `image` may be mapped. On tmpfs a hole takes memory once it is read that way.
    pub(super) fn prepare(image: &Image) -> bool {
        let is_safe = fstatfs(image.file()).is_ok_and(|it| it.f_type != libc::TMPFS_MAGIC)
            || image.geometry().is_device;
        if is_safe {
            sigbus::install_handler();
        }
        is_safe
    }

    /// Maps nothing yet. The image must be one that [`Self::prepare`] has accepted.
    pub(super) fn new() -> Self {
        Self { view: None, streak: 0, refusals: 0, major_faults: 0 }
    }

    /// Fills `buffers` from `offset`, and returns whether it has.
    pub(super) fn read(&mut self, offset: u64, buffers: &Buffers) -> bool {
        let (Some(view), Ok(offset)) = (&mut self.view, usize::try_from(offset)) else {
            return false;
        };
        if self.streak < WARM_STREAK || !view.suits(offset, buffers) {
            return false;
        }
        if !view.admit(offset) || !view.admit(offset + buffers.len()) {
            self.refusals += 1;
            if self.refusals == REFUSALS_BEFORE_RENEWAL {
                *self = Self::new();
            }
            return false;
        }
        let is_copied = view.copy(offset, buffers);
        if !is_copied {
            self.streak = 0;
        }
        is_copied
    }

    /// Learns from the time that a copy took.
    pub(super) fn note_copy_time(&mut self, time: Duration) {
        if time > SLOW_COPY && self.has_waited_for_a_page() {
            self.streak = 0;
        }
    }

    /// Learns from a read that went the usual way.
    pub(super) fn note_read(&mut self, was_cached: bool, image: &Image) {
        self.streak = if was_cached { self.streak.saturating_add(1) } else { 0 };
        if self.streak == WARM_STREAK {
            self.view = self.view.take().or_else(|| View::of(image));
            self.has_waited_for_a_page();
        }
    }

    fn has_waited_for_a_page(&mut self) -> bool {
        let faults = ThreadUsage::now().major_faults;
        faults > std::mem::replace(&mut self.major_faults, faults)
    }
}

impl View {
    fn of(image: &Image) -> Option<Self> {
        let len = usize::try_from(image.size()).ok()?;
        sigbus::accept_on_this_thread();
        // SAFETY: the mapping is new, and no reference to it is ever made.
        let start = unsafe {
            let start = mmap(null_mut(), len, ProtFlags::READ, MapFlags::SHARED, image.file(), 0);
            // A cold page then stalls the queue for that page alone.
            let start = start.ok()?;
            // Advice that is refused costs speed alone.
            let _ = madvise(start, len, Advice::Random);
            start
        };
        let touched = vec![0; (len / SPAN_BYTES + 2).div_ceil(64)];
        Some(Self { start: start.cast(), len, touched, spans: 0 })
    }

    /// Where the last page starts. See [`Self::copy`].
    fn sentinel(&self) -> usize {
        (self.len - 1) / PAGE_BYTES * PAGE_BYTES
    }

    fn suits(&self, offset: usize, buffers: &Buffers) -> bool {
        let end = offset.saturating_add(buffers.len());
        buffers.is_ram() && buffers.len() <= MAX_READ && end <= self.sentinel()
    }

    /// Returns whether the page table for `offset` exists, or may be made.
    fn admit(&mut self, offset: usize) -> bool {
        let span = (self.start.addr() % SPAN_BYTES + offset) / SPAN_BYTES;
        let word = &mut self.touched[span / 64];
        let bit = 1 << (span % 64);
        if *word & bit == 0 && self.spans < MAX_SPANS {
            *word |= bit;
            self.spans += 1;
        }
        *word & bit != 0
    }

    /// Copies a read that [`Self::suits`], and returns whether it succeeded.
    fn copy(&self, mut offset: usize, buffers: &Buffers) -> bool {
        // SAFETY: `suits` has put each source within the mapping, and each part of `buffers` in RAM.
        let copy = |to, offset, len| unsafe { sigbus::copy(to, self.start.add(offset), len) };
        let is_whole = buffers.iovecs().iter().all(|part| {
            offset += part.iov_len;
            copy(part.iov_base.cast(), offset - part.iov_len, part.iov_len)
        });
        // If the file now ends within a page, the rest of that reads as zeroes and does not fault.
        // The page that was its last does.
        is_whole && copy([0].as_mut_ptr(), self.sentinel(), 1)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view owns the mapping. Unmapping all of it cannot fail.
        let _ = unsafe { munmap(self.start.cast_mut().cast(), self.len) };
    }
}
