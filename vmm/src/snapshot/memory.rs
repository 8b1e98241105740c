//! Finds the pages that a snapshot needs, and writes them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use turnstile_devices::page_set::{PAGE_SIZE, PageSet, append_run};
use turnstile_devices::{GuestRam, Span};
use vm_memory::{MmapRegion, VolatileMemory};

use super::page_server::PageServer;
use super::state::MAX_LAYERS;
use crate::kvm::KvmVm;
use crate::memory::{HUGE_PAGE, Image, Layer, pagemap};

const BLOCK_PAGES: usize = HUGE_PAGE / PAGE_SIZE;
pub(super) const ZEROES: &[u8] = &[0; PAGE_SIZE];

/// Up to this much is copied during the pause and written after it, which is many times quicker
/// than a system call for each scattered page.
const MAX_STAGED_BYTES: usize = 64 << 20;

/// What a VM knows of its last snapshot, or of the one from which it was restored.
pub(crate) struct History {
    /// Every page that has not been touched since is as these have it.
    pub(super) layers: Vec<Layer>,
    /// The process that has those pages instead.
    pub(super) page_server: Option<PageServer>,
    /// Whether there is such a snapshot.
    pub(super) has_base: bool,
    /// Whether KVM and the devices log what they write.
    is_logging: bool,
    /// The pages that were written since `layers`, if the logs go back that far. Only a save that has
    /// succeeded clears them.
    pub(super) dirty: Option<PageSet>,
}

/// The memory of a snapshot that is being written.
pub(super) struct NewLayer {
    layer: Layer,
    /// Whether the layer lies on those of the [`History`].
    is_diff: bool,
    /// The pages of `layer.runs` in turn, if they have yet to be written.
    staged: Option<MmapRegion>,
}

impl History {
    pub(crate) fn of_boot(is_logging: bool) -> Self {
        Self { layers: Vec::new(), page_server: None, has_base: false, is_logging, dirty: None }
    }

    /// Says where the memory of a restored VM is from.
    pub(crate) fn set_origin(
        &mut self,
        layers: Vec<Layer>,
        page_server: Option<PageServer>,
        page_count: usize,
    ) {
        self.page_server = page_server;
        self.adopt(layers, page_count);
    }

    /// Takes the memory of a paused VM into the empty `file`, or aside for [`NewLayer::finish`].
    ///
    /// # Safety
    ///
    /// Nothing may write to the VM's RAM meanwhile.
    pub(super) unsafe fn capture(
        &mut self,
        vm: &KvmVm,
        file: File,
        wants_diff: bool,
    ) -> io::Result<NewLayer> {
        // SAFETY: the caller vouches for the RAM.
        let ram = unsafe { PausedRam::new(&vm.memory) };
        self.collect_logs(vm)?;
        if wants_diff && !self.is_logging && !vm.memory.has_unlogged_writer() {
            vm.start_dirty_log()?;
            self.is_logging = true;
        }
        file.set_len((vm.memory.page_count() * PAGE_SIZE) as u64)?;
        let file = Arc::new(file);

        if !wants_diff || !(1..MAX_LAYERS).contains(&self.layers.len()) {
            let written = ram.write(&self.maybe_not_zero(&vm.memory)?.runs(), &file)?;
            let layer = Layer { file, runs: whole_blocks(written, vm.memory.page_count()) };
            return Ok(NewLayer { layer, is_diff: false, staged: None });
        }
        let runs = match &self.dirty {
            Some(dirty) => dirty.runs(),
            None => self.compare(&ram)?,
        };
        let staged = ram.stage(&runs)?;
        if staged.is_none() {
            ram.write(&runs, &file)?;
        }
        Ok(NewLayer { layer: Layer { file, runs }, is_diff: true, staged })
    }

    /// The layers of a snapshot whose newest is `new`.
    pub(super) fn with(&self, new: &NewLayer) -> Vec<Layer> {
        let below = if new.is_diff { &self.layers[..] } else { &[] };
        below.iter().chain([&new.layer]).cloned().collect()
    }

    /// Makes the snapshot of the last [`Self::capture`] the one that the next diff lies on.
    pub(super) fn adopt(&mut self, layers: Vec<Layer>, page_count: usize) {
        self.layers = layers;
        self.start_interval(page_count);
    }

    /// Counts what is written from now on for the next diff.
    pub(super) fn start_interval(&mut self, page_count: usize) {
        self.has_base = true;
        if self.is_logging {
            self.dirty = Some(PageSet::new(page_count));
        }
    }

    pub(super) fn collect_logs(&mut self, vm: &KvmVm) -> io::Result<()> {
        if !self.is_logging {
            return Ok(());
        }
        // If KVM fails halfway then some of its log is lost, and the next diff compares instead.
        let dirty = self.dirty.take();
        let devices = vm.memory.dirty_log();
        vm.take_dirty_log(devices)?;
        for run in devices.runs() {
            devices.remove(run.clone());
            if let Some(dirty) = &dirty {
                dirty.insert(run);
            }
        }
        if !vm.memory.has_unlogged_writer() {
            self.dirty = dirty;
        }
        Ok(())
    }

    fn maybe_not_zero(&self, ram: &GuestRam) -> io::Result<PageSet> {
        let pages = pagemap::touched(ram)?;
        if !ram.is_shared() {
            // A restored guest has its snapshot's pages whether or not it has touched them.
            self.add_layers_to(&pages);
        }
        Ok(pages)
    }

    fn add_layers_to(&self, pages: &PageSet) {
        for run in self.layers.iter().flat_map(|layer| &layer.runs) {
            pages.insert(run.clone());
        }
    }

    /// The pages that differ from the layers.
    fn compare(&self, ram: &PausedRam<'_>) -> io::Result<Vec<Range<usize>>> {
        let earlier = Image::new(ram.0.page_count(), &self.layers)?;
        let in_use = self.maybe_not_zero(ram.0)?;
        let candidates = PageSet::new(ram.0.page_count());
        self.add_layers_to(&candidates);
        for run in in_use.runs() {
            candidates.insert(run);
        }
        let mut changed = Vec::new();
        for span in candidates.runs().into_iter().flat_map(|run| ram.0.spans(run)) {
            for (page, bytes) in span.pages.clone().zip(ram.bytes(&span).chunks(PAGE_SIZE)) {
                let now = if in_use.contains(page) { bytes } else { ZEROES };
                if now != earlier.page(page) {
                    append_run(&mut changed, page..page + 1);
                }
            }
        }
        Ok(changed)
    }
}

impl NewLayer {
    /// Writes what was set aside. The guest may be running again.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        let Some(staged) = self.staged.take() else { return Ok(()) };
        // SAFETY: this function owns the mapping.
        let mut rest = unsafe { std::slice::from_raw_parts(staged.as_ptr(), staged.len()) };
        for run in &self.layer.runs {
            let bytes = rest.split_off(..run.len() * PAGE_SIZE).unwrap_or_default();
            write_pages(&self.layer.file, run.start, bytes, &mut Vec::new())?;
        }
        Ok(())
    }
}

/// RAM to which nothing writes.
pub(super) struct PausedRam<'a>(&'a GuestRam);

impl<'a> PausedRam<'a> {
    /// # Safety
    ///
    /// Nothing may write to `ram` while the result lives.
    pub(super) unsafe fn new(ram: &'a GuestRam) -> Self {
        Self(ram)
    }

    /// `span` must be one of this RAM's.
    pub(super) fn bytes(&self, span: &Span) -> &[u8] {
        // SAFETY: the RAM is mapped, and does not change.
        unsafe { std::slice::from_raw_parts(span.host, span.byte_len()) }
    }

    /// Returns the pages that were not zeroes, and so were written.
    pub(super) fn write(
        &self,
        runs: &[Range<usize>],
        file: &File,
    ) -> io::Result<Vec<Range<usize>>> {
        let mut written = Vec::new();
        for span in runs.iter().flat_map(|run| self.0.spans(run.clone())) {
            write_pages(file, span.pages.start, self.bytes(&span), &mut written)?;
        }
        Ok(written)
    }

    /// A copy of the pages, unless they are none or too many.
    fn stage(&self, runs: &[Range<usize>]) -> io::Result<Option<MmapRegion>> {
        let len = runs.iter().map(|run| run.len() * PAGE_SIZE).sum();
        if !(1..=MAX_STAGED_BYTES).contains(&len) {
            return Ok(None);
        }
        let staged = MmapRegion::new(len.next_multiple_of(HUGE_PAGE)).map_err(io::Error::other)?;
        // SAFETY: the advice changes no contents. Without huge pages the copy only takes longer.
        unsafe { libc::madvise(staged.as_ptr().cast(), staged.len(), libc::MADV_HUGEPAGE) };
        let mut offset = 0;
        for span in runs.iter().flat_map(|run| self.0.spans(run.clone())) {
            let place = staged.get_slice(offset, span.byte_len()).map_err(io::Error::other)?;
            place.copy_from(self.bytes(&span));
            offset += span.byte_len();
        }
        Ok(Some(staged))
    }
}

/// Writes `bytes` from page `first` on, but leaves holes for pages of zeroes. Adds the others to `written`.
fn write_pages(
    file: &File,
    first: usize,
    bytes: &[u8],
    written: &mut Vec<Range<usize>>,
) -> io::Result<()> {
    let mut runs = Vec::new();
    for (index, page) in bytes.chunks(PAGE_SIZE).enumerate() {
        if page != ZEROES {
            append_run(&mut runs, index..index + 1);
        }
    }
    for run in runs {
        let offset = (first + run.start) * PAGE_SIZE;
        file.write_all_at(&bytes[run.start * PAGE_SIZE..run.end * PAGE_SIZE], offset as u64)?;
        append_run(written, first + run.start..first + run.end);
    }
    Ok(())
}

/// Widens the runs of a full snapshot, whose holes are all zeroes, so that a restore maps few ranges.
/// The blocks that are left can have huge pages.
fn whole_blocks(runs: Vec<Range<usize>>, page_count: usize) -> Vec<Range<usize>> {
    let mut blocks = Vec::new();
    for run in runs {
        let end = run.end.next_multiple_of(BLOCK_PAGES).min(page_count);
        append_run(&mut blocks, run.start / BLOCK_PAGES * BLOCK_PAGES..end);
    }
    blocks
}
