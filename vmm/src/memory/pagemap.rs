//! Asks the host which pages of the guest's RAM exist, without touching any
//! (Linux's Documentation/admin-guide/mm/pagemap.rst).

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use turnstile_devices::GuestRam;
use turnstile_devices::page_set::{PAGE_SIZE, PageSet};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

const ENTRY_LEN: usize = size_of::<u64>();
const ENTRIES_PER_READ: usize = 4096;

/// What this process has behind a page that was touched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Touch {
    /// A file's page, or the kernel's page of zeroes.
    Read,
    /// A page of its own.
    Written,
}

/// Calls `visit` for each of these `pages` of private RAM that has been touched, in ascending order.
pub(crate) fn scan(
    ram: &GuestRam,
    pages: Range<usize>,
    mut visit: impl FnMut(usize, Touch),
) -> io::Result<()> {
    // Unlike /proc/self/pagemap, this path is open to the sandbox.
    let pagemap = File::open("/proc/thread-self/pagemap")?;
    let mut buffer = vec![0; ENTRIES_PER_READ * ENTRY_LEN];
    for first in pages.clone().step_by(ENTRIES_PER_READ) {
        for span in ram.spans(first..pages.end.min(first + ENTRIES_PER_READ)) {
            let bytes = &mut buffer[..span.pages.len() * ENTRY_LEN];
            pagemap.read_exact_at(bytes, (span.host.addr() / PAGE_SIZE * ENTRY_LEN) as u64)?;
            for (page, entry) in span.pages.zip(bytes.as_chunks().0) {
                let entry = u64::from_ne_bytes(*entry);
                if entry & (PRESENT | SWAPPED) != 0 {
                    let is_own = entry & OF_A_FILE == 0 && entry & (EXCLUSIVE | SWAPPED) != 0;
                    visit(page, if is_own { Touch::Written } else { Touch::Read });
                }
            }
        }
    }
    Ok(())
}

/// The pages that have been touched, or all of them on a host that does not say.
pub(crate) fn touched(ram: &GuestRam) -> io::Result<PageSet> {
    let touched = PageSet::new(ram.page_count());
    if ram.is_shared() {
        // Another process may have touched these, and reading a hole would fill it.
        for (region, span) in ram.iter().zip(ram.spans(0..ram.page_count())) {
            let file = region.file_offset().ok_or(io::ErrorKind::Unsupported)?.file();
            for run in data_pages(file, span.pages.len())? {
                touched.insert(span.pages.start + run.start..span.pages.start + run.end);
            }
        }
    } else if let Err(error) =
        scan(ram, 0..ram.page_count(), |page, _| touched.insert(page..page + 1))
    {
        log::debug!("all of the guest's RAM is read, for want of the page map: {error}");
        touched.insert(0..ram.page_count());
    }
    Ok(touched)
}

/// The runs among the first `page_count` pages of `file` that are not holes.
pub(crate) fn data_pages(file: &File, page_count: usize) -> io::Result<Vec<Range<usize>>> {
    let to_page = |page: u64| usize::try_from(page).unwrap_or(usize::MAX).min(page_count);
    let mut runs = Vec::new();
    let mut end = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(runs),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        runs.push(to_page(start / PAGE_SIZE as u64)..to_page(end.div_ceil(PAGE_SIZE as u64)));
    }
}
