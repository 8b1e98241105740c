//! Puts a snapshot's memory behind the guest's RAM.
//!
//! The memory is a stack of layers. Each is a sparse file as large as the RAM, of which some runs of
//! pages count. A page is that of the last layer that has it, or else zeroes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, madvise, mmap};
use turnstile_devices::page_set::{PAGE_SIZE, PageSet};
use turnstile_devices::{GuestRam, SnapshotPages, Span};

use super::pagemap::data_pages;
use super::{Backing, HugePages, KEEP_PRIVATE, Memory};

/// Each run adds up to two mappings to this process, of which Linux allows 65,530. Further runs are
/// copied.
const MAX_MAPPED_RUNS: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(crate) file: Arc<File>,
    /// The pages that count, in ascending order.
    pub(crate) runs: Vec<Range<usize>>,
}

/// Gives `ram`, which nothing uses yet, the contents of `layers`.
pub(crate) fn load_layers(ram: &GuestRam, layers: &[Layer], backing: Backing) -> io::Result<()> {
    if !backing.maps_snapshot() {
        return copy_layers(ram, layers);
    }
    let mapped = PageSet::new(ram.page_count());
    let mut runs_left = MAX_MAPPED_RUNS;
    for layer in layers {
        for span in layer.runs.iter().flat_map(|run| ram.spans(run.clone())) {
            if runs_left == 0 {
                // SAFETY: nothing uses the RAM yet.
                unsafe { read(&layer.file, &span) }?;
                continue;
            }
            runs_left -= 1;
            // SAFETY: as above.
            unsafe { map(&layer.file, &span) }?;
            mapped.insert(span.pages);
        }
    }
    for span in ram.spans(0..ram.page_count()) {
        for advice in KEEP_PRIVATE {
            // SAFETY: the advice changes no contents.
            unsafe { madvise(span.host.cast(), span.byte_len(), advice) }?;
        }
    }
    ram.set_snapshot_pages(SnapshotPages::new(mapped, backing.pages.advice()));
    Ok(())
}

/// Copies each page once, and leaves alone those that are holes in their layer.
fn copy_layers(ram: &GuestRam, layers: &[Layer]) -> io::Result<()> {
    let page_count = ram.page_count();
    for (index, layer) in layers.iter().enumerate() {
        let wanted = PageSet::new(page_count);
        for run in data_pages(&layer.file, page_count)? {
            wanted.insert(run);
        }
        let mut next = 0;
        for run in &layer.runs {
            wanted.remove(next..run.start);
            next = run.end;
        }
        wanted.remove(next..page_count);
        for run in layers[index + 1..].iter().flat_map(|later| &later.runs) {
            wanted.remove(run.clone());
        }
        for span in wanted.runs().into_iter().flat_map(|run| ram.spans(run)) {
            // SAFETY: nothing uses the RAM yet.
            unsafe { read(&layer.file, &span) }?;
        }
    }
    Ok(())
}

/// # Safety
///
/// `span` must be RAM that is mapped, and that nothing else uses.
unsafe fn map(file: &File, span: &Span) -> io::Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the caller vouches for the range.
    unsafe { mmap(span.host.cast(), span.byte_len(), access, flags, file, span.file_offset()) }?;
    Ok(())
}

/// # Safety
///
/// As for [`map`].
unsafe fn read(file: &File, span: &Span) -> io::Result<()> {
    // SAFETY: the caller vouches for the range.
    let bytes = unsafe { std::slice::from_raw_parts_mut(span.host, span.byte_len()) };
    file.read_exact_at(bytes, span.file_offset())
}

/// The memory that some layers make together, for comparing a guest's with it.
pub(crate) struct Image(GuestRam);

impl Image {
    pub(crate) fn new(page_count: usize, layers: &[Layer]) -> io::Result<Self> {
        let backing = Backing { pages: HugePages::Off, ..Backing::default() };
        let bytes = (page_count * PAGE_SIZE) as u64;
        let Memory { ram, .. } = Memory::allocate(Some(0..bytes), backing, Vec::new(), Vec::new())?;
        load_layers(&ram, layers, backing)?;
        Ok(Self(ram))
    }

    /// The bytes of a page, which are none beyond the end.
    pub(crate) fn page(&self, page: usize) -> &[u8] {
        match self.0.spans(page..page + 1).next() {
            // SAFETY: `self` keeps the page mapped, and nothing writes to it.
            Some(span) => unsafe { std::slice::from_raw_parts(span.host, PAGE_SIZE) },
            None => &[],
        }
    }
}
