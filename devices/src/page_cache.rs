//! What the host's page cache holds of a file.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use linux_raw_sys::general::{__NR_cachestat, cachestat, cachestat_range};

const PAGE: u64 = 4096;

/// How many bytes of a range are in the page cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cached {
    pub total: u64,
    /// The bytes of the pages that have changed, and that the host has yet to write back.
    pub dirty: u64,
}

impl Cached {
    /// Linux answers from 6.5 on, and may refuse a process that could not write the file.
    pub fn of(file: BorrowedFd<'_>, range: &Range<u64>) -> io::Result<Self> {
        let range = cachestat_range { off: range.start, len: range.end - range.start };
        let mut pages = cachestat {
            nr_cache: 0,
            nr_dirty: 0,
            nr_writeback: 0,
            nr_evicted: 0,
            nr_recently_evicted: 0,
        };
        let call = libc::c_long::from(__NR_cachestat);
        // SAFETY: the kernel reads one `cachestat_range` and writes one `cachestat`.
        match unsafe { libc::syscall(call, file.as_raw_fd(), &raw const range, &raw mut pages, 0) }
        {
            0 => Ok(Self { total: pages.nr_cache * PAGE, dirty: pages.nr_dirty * PAGE }),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
