//! Reads that are copied from a mapping of the image, with no system call.
//!
//! A copy only ever succeeds or declines. A declined read goes the usual way, which finds the error.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use turnstile_sys::ThreadUsage;

use super::image::Image;
use super::options::Engine;
use super::sigbus;
use crate::virtio::Buffers;

const PAGE_BYTES: usize = 4096;

/// What one page table maps.
const SPAN_BYTES: usize = 2 << 20;

/// A queue maps 4 GiB at most, with 8 MiB of page tables and at worst as much again above them.
const MAX_SPANS: usize = 2048;

/// After so many reads beyond those spans the mapping is made anew, to follow the guest. That takes
/// milliseconds, and so must be rare.
const REFUSALS_BEFORE_RENEWAL: u32 = 1 << 22;

/// Each page that stalls the queue doubles the streak that the mapping needs, up to this.
const MAX_STREAK: u32 = 1 << 16;

/// Only after a slower copy is the kernel asked whether a page had to be read.
const SLOW_COPY: Duration = Duration::from_micros(20);

/// A mapping that is unused for so long is removed, with its page tables and its share of `Rss`.
const LIFETIME: Duration = Duration::from_secs(1);

/// Which reads are copied from a mapping.
#[derive(Clone, Copy)]
pub(super) struct Eagerness {
    /// The number of cached reads in a row after which the mapping is used.
    streak: u32,
    /// The longest read that counts, and that is copied.
    max_read: usize,
}

impl Eagerness {
    /// What `engine=mmap` asks for. Beside a longer copy a system call costs nothing.
    const ASKED: Self = Self { streak: 128, max_read: 256 << 10 };

    /// The default, for loads that surely earn the page faults back. A boot is none of them.
    const CAUTIOUS: Self = Self { streak: 4096, max_read: 16 << 10 };

    /// Returns `None` if `image` is never mapped. On tmpfs a hole takes memory once it is read so.
    pub(super) fn choose(engine: Engine, image: &Image) -> Option<Self> {
        let eagerness = match engine {
            Engine::Mmap => Self::ASKED,
            Engine::Auto if sigbus::has_handler() && image.is_local() => Self::CAUTIOUS,
            Engine::Auto | Engine::Threads => return None,
        };
        let is_safe = image.geometry().is_device
            || image.file_system().is_some_and(|kind| kind != libc::TMPFS_MAGIC);
        if !is_safe || image.geometry().direct.is_some() {
            return None;
        }
        sigbus::install_handler();
        Some(eagerness)
    }
}

/// One queue's mapping, and whether it is in use.
pub(super) struct Mapped {
    eagerness: Eagerness,
    view: Option<View>,
    streak: u32,
    needed_streak: u32,
    refusals: u32,
    major_faults: i64,
    last_use: Instant,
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
    /// Maps nothing yet.
    pub(super) fn new(eagerness: Eagerness, now: Instant) -> Self {
        Self {
            eagerness,
            view: None,
            streak: 0,
            needed_streak: eagerness.streak,
            refusals: 0,
            major_faults: 0,
            last_use: now,
        }
    }

    /// Whether [`Self::read`] may copy.
    pub(super) fn is_in_use(&self) -> bool {
        self.view.is_some() && self.streak >= self.needed_streak
    }

    /// Fills `buffers` from `offset`, and returns whether it has.
    ///
    /// # Safety
    ///
    /// This thread must hold a [`sigbus::Unblocked`].
    pub(super) unsafe fn read(&mut self, offset: u64, buffers: &Buffers) -> bool {
        let (Some(view), Ok(offset)) = (&mut self.view, usize::try_from(offset)) else {
            return false;
        };
        if self.streak < self.needed_streak
            || buffers.len() > self.eagerness.max_read
            || !buffers.is_ram()
        {
            return false;
        }
        // A qcow2 image may have grown past its mapping.
        let end = offset.saturating_add(buffers.len());
        if end > view.sentinel() || !view.admit(offset) || !view.admit(end) {
            self.refusals += 1;
            if self.refusals == REFUSALS_BEFORE_RENEWAL {
                *self = Self::new(self.eagerness, self.last_use);
            }
            return false;
        }
        let is_copied = view.copy(offset, buffers);
        if !is_copied {
            self.streak = 0;
        }
        is_copied
    }

    /// Learns from a copy that took from `started` until `now`.
    pub(super) fn note_copy(&mut self, started: Instant, now: Instant) {
        self.last_use = now;
        if now - started > SLOW_COPY && self.has_waited_for_a_page() {
            self.streak = 0;
            self.needed_streak = (2 * self.needed_streak).min(MAX_STREAK);
        }
    }

    /// Learns from a read of `len` bytes that went the usual way.
    pub(super) fn note_read(&mut self, len: usize, was_cached: bool, image: &Image, now: Instant) {
        if !was_cached {
            self.streak = 0;
        } else if len <= self.eagerness.max_read && self.streak < self.needed_streak {
            self.streak += 1;
            if self.streak == self.needed_streak {
                self.view = self.view.take().or_else(|| View::of(image));
                self.last_use = now;
                self.has_waited_for_a_page();
            }
        }
    }

    /// When the mapping is to be removed, if there is one.
    pub(super) fn expiry(&self) -> Option<Instant> {
        self.view.as_ref().map(|_| self.last_use + LIFETIME)
    }

    pub(super) fn unmap_if_expired(&mut self, now: Instant) {
        if self.expiry().is_some_and(|expiry| now >= expiry) {
            *self = Self::new(self.eagerness, now);
        }
    }

    fn has_waited_for_a_page(&mut self) -> bool {
        let faults = ThreadUsage::now().major_faults;
        faults > std::mem::replace(&mut self.major_faults, faults)
    }
}

impl View {
    fn of(image: &Image) -> Option<Self> {
        let size = if image.geometry().grows { image.current_size().ok()? } else { image.size() };
        let len = usize::try_from(size).ok()?;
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

    /// Copies a read into RAM that ends before the sentinel, and returns whether it succeeded.
    fn copy(&self, mut offset: usize, buffers: &Buffers) -> bool {
        // SAFETY: the caller has put each source within the mapping, and each part of `buffers` in RAM.
        let copy = |to, offset, len| unsafe { sigbus::copy(to, self.start.add(offset), len) };
        let is_whole = buffers.iovecs().iter().all(|part| {
            offset += part.iov_len;
            copy(part.iov_base.cast(), offset - part.iov_len, part.iov_len)
        });
        // If the file now ends within a page, the rest of that reads as zeroes and does not fault.
        // The page that was its last does.
        is_whole && copy([0; sigbus::WORD].as_mut_ptr(), self.sentinel(), sigbus::WORD)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view owns the mapping. Unmapping all of it cannot fail.
        let _ = unsafe { munmap(self.start.cast_mut().cast(), self.len) };
    }
}
