//! Gives huge pages to a memfd on a host that would not, and only to the ranges in use.
//!
//! Nothing announces a first touch, so this looks for them: often while the guest's use grows, and
//! once a second otherwise. The guest takes some small faults in each range meanwhile.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::fs::{SeekFrom, seek};
use turnstile_devices::GuestRam;
use turnstile_sys::wait_readable;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

use super::HUGE_PAGE;

const MIN_INTERVAL: Duration = Duration::from_millis(1);
const MAX_INTERVAL: Duration = Duration::from_secs(1);

/// Linux has this advice from 6.1 on.
const MADV_COLLAPSE: libc::c_int = 25;

pub(crate) struct Collapser {
    memory: GuestRam,
    /// Which huge pages of each region are dealt with.
    done: Vec<Vec<bool>>,
    blocks: u64,
    /// Whether a range was busy in the last scan.
    must_retry: bool,
}

impl Collapser {
    pub(crate) fn new(memory: GuestRam) -> Self {
        let done = memory.iter().map(|region| vec![false; region.size() / HUGE_PAGE]).collect();
        Self { memory, done, blocks: 0, must_retry: false }
    }

    /// Collapses each range that has come into use, and returns whether any memory has.
    pub(crate) fn scan(&mut self) -> bool {
        let files =
            self.memory.iter().filter_map(|region| region.file_offset()?.file().metadata().ok());
        let blocks = files.map(|metadata| metadata.blocks()).sum();
        let has_grown = std::mem::replace(&mut self.blocks, blocks) != blocks;
        if !std::mem::take(&mut self.must_retry) && !has_grown {
            return false;
        }
        for (region, done) in self.memory.iter().zip(&mut self.done) {
            let mut next = 0;
            while let Some(index) = next_in_use(region, next).filter(|index| *index < done.len()) {
                // A range that the balloon has emptied must be collapsed again after its next use.
                done[next..index].fill(false);
                done[index] = done[index] || collapse(region, index);
                self.must_retry |= !done[index];
                next = index + 1;
            }
            done[next..].fill(false);
        }
        has_grown
    }

    /// Scans until `stop` is readable. This needs a thread of its own: making room for a huge page is slow.
    pub(crate) fn run(mut self, stop: BorrowedFd<'_>) {
        let mut interval = MIN_INTERVAL;
        while !matches!(wait_readable([stop], Some(interval)), Ok([true])) {
            interval = if self.scan() { MIN_INTERVAL } else { MAX_INTERVAL.min(2 * interval) };
        }
    }
}

/// The first huge page from `index` on in which any page exists.
fn next_in_use(region: &GuestRegionMmap, index: usize) -> Option<usize> {
    let offset = seek(region.file_offset()?.file(), SeekFrom::Data((index * HUGE_PAGE) as u64));
    Some(usize::try_from(offset.ok()?).ok()? / HUGE_PAGE)
}

/// Returns false if the range is worth another try.
fn collapse(region: &GuestRegionMmap, index: usize) -> bool {
    let start = region.as_ptr().wrapping_add(index * HUGE_PAGE);
    // SAFETY: the range lies within the region, and keeps its contents.
    let failed = unsafe { libc::madvise(start.cast(), HUGE_PAGE, MADV_COLLAPSE) } != 0;
    !failed || io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock
}
