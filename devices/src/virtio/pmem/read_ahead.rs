//! Maps pages for a guest that reads an image in order, before it touches them.
//!
//! KVM maps one page for each EPT violation, and tells no one. So the image is mapped piece by piece as
//! it is first touched, which a userfaultfd reports. A read that enters a piece at its first page, behind
//! a piece that is in use, is taken for a sequential one. The next pieces are then read in and mapped
//! for the guest, twice as many each time. After any other access the guest takes its own faults.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::fstatfs;
use turnstile_sys::sandbox::rules::PREFAULT_FOR_GUEST;
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::wait_readable;

use crate::fault::Intent;
use crate::page_cache::Cached;
use crate::userfault::{self, Fault, Userfault};
use crate::virtio::StopSignal;
use crate::window::{Access, Prefault, Window};

const PAGE: u64 = 4096;

/// The size of a huge page.
const PIECE: u64 = 2 << 20;

/// The most that is read ahead at once. The guest waits meanwhile.
const MAX_AHEAD: u64 = 8 * PIECE;

/// Each fault adds up to three mappings to this process's, of which Linux allows 65,530. After this
/// many the rest of the image is mapped at once.
const MAX_FAULTS: usize = 4096;

/// The system calls of the thread that reads ahead. It cannot have further memory watched.
pub(super) const POLICY: DevicePolicy = DevicePolicy {
    worker: &[
        Rule::Calls(&[Sysno::read, Sysno::ppoll, Sysno::cachestat]),
        Rule::Calls(&[Sysno::fstat, Sysno::fstatfs, Sysno::mremap]),
        Rule::Ioctls(&[userfault::WAKE]),
        PREFAULT_FOR_GUEST,
    ],
    ..DevicePolicy::NONE
};

/// An image at the start of a window, of which only the pieces that have been touched are mapped.
pub(super) struct ReadAhead {
    window: Arc<Window>,
    file: File,
    /// The image's size, in whole pages.
    len: u64,
    access: Access,
    is_on_tmpfs: bool,
    prefault: Prefault,
    /// Once this is closed, a piece that is not mapped would read as zeroes and lose what is written.
    userfault: Userfault,
    /// The offset of each piece that is mapped, and how many bytes were read ahead together with it.
    mapped: BTreeMap<u64, u64>,
}

impl ReadAhead {
    /// Fails if the host grants no userfaultfd. The caller must then map the image itself.
    pub fn new(
        window: Arc<Window>,
        file: &File,
        len: u64,
        access: Access,
        prefault: Prefault,
    ) -> io::Result<Self> {
        let file = file.try_clone()?;
        let is_on_tmpfs = fstatfs(&file)?.f_type == libc::TMPFS_MAGIC;
        window.pad(0, len, access)?;
        // A store would have the host clear a huge page before it reports the fault.
        window.prefer_huge_pages(0, len, false)?;
        let userfault = Userfault::watch(window.host_start(), len)?;
        let mapped = BTreeMap::new();
        Ok(Self { window, file, len, access, is_on_tmpfs, prefault, userfault, mapped })
    }

    /// Serves faults until the thread is stopped, and leaves the whole image mapped.
    pub fn run(mut self, stop: &StopSignal) {
        if let Err(error) = turnstile_sys::catch_panic(|| self.serve_faults(stop)) {
            log::warn!("pmem is no longer read ahead: {error}");
        }
        if let Err(error) = self.map_rest() {
            log::error!("a part of pmem cannot be mapped: {error}");
            // A guest that waits for ever loses no data.
            std::mem::forget(self.userfault);
        }
    }

    fn serve_faults(&mut self, stop: &StopSignal) -> io::Result<()> {
        let mut faults = 0;
        while faults < MAX_FAULTS && !stop.is_requested() {
            wait_readable([self.userfault.as_fd(), stop.waker().fd()], None)?;
            if let Some(fault) = self.userfault.next_fault()? {
                self.serve(&fault)?;
                faults += 1;
            }
        }
        Ok(())
    }

    fn serve(&mut self, fault: &Fault) -> io::Result<()> {
        let start = fault.offset - fault.offset % PIECE;
        let piece = start..self.len.min(start + PIECE);
        if self.mapped.contains_key(&start) {
            return self.userfault.wake(&piece);
        }
        let Some(ahead) = self.range_ahead(fault) else {
            self.map(&piece)?;
            self.mapped.insert(start, 0);
            return self.userfault.wake(&piece);
        };
        // An interrupt sends the vCPU back to its access. So that page comes last, or the guest would
        // overtake this thread and fault on each page itself.
        self.map_for_guest(&(start + PAGE..ahead.end))?;
        self.map_for_guest(&(start..start + PAGE))?;
        for piece in 0..(ahead.end - start).div_ceil(PIECE) {
            self.mapped.insert(start + piece * PIECE, ahead.end - start);
        }
        self.userfault.wake(&ahead)
    }

    /// What to read in for `fault`, if that is part of a sequential read.
    fn range_ahead(&self, fault: &Fault) -> Option<Range<u64>> {
        let start = fault.offset;
        if fault.is_write || start + PAGE == self.len {
            return None;
        }
        let last_time = self.mapped.get(&start.checked_sub(PIECE)?)?;
        let next_mapped = self.mapped.range(start..).next().map_or(self.len, |(next, _)| *next);
        let range = start..next_mapped.min(start + (2 * last_time).clamp(PIECE, MAX_AHEAD));
        // On tmpfs, reading a hole through a mapping fills it.
        if self.is_on_tmpfs && Cached::of(self.file.as_fd(), &range).ok()?.total < range.end - start
        {
            return None;
        }
        Some(range)
    }

    fn map_for_guest(&self, range: &Range<u64>) -> io::Result<()> {
        let len = range.end - range.start;
        self.map(range)?;
        // A store to a huge page would make all of it dirty, and give all of it blocks.
        if !self.access.writable {
            self.window.prefer_huge_pages(range.start, len, true)?;
        }
        // If a page cannot be read, the guest's own access to it ends the run.
        if self.window.populate(range.start, len, Intent::Read).is_ok() {
            let start = self.window.guest_range().start + range.start;
            (self.prefault)(start..start + len);
        }
        Ok(())
    }

    fn map(&self, range: &Range<u64>) -> io::Result<()> {
        let len = range.end - range.start;
        self.window.map(range.start, len, self.file.as_fd(), range.start, self.access)
    }

    /// Maps what lies between the mapped pieces. A gap that cannot be mapped is made inaccessible.
    fn map_rest(&self) -> io::Result<()> {
        let mut start = 0;
        for &end in self.mapped.keys().chain([&self.len]) {
            if start < end {
                self.map(&(start..end)).or_else(|_| self.window.unmap(start, end - start))?;
            }
            start = end + PIECE;
        }
        self.userfault.wake(&(0..self.len))
    }
}
