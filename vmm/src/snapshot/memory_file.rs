//! Writes the guest's memory as Firecracker does: over whatever the file holds, with the RAM's
//! regions one after another. In a diff, the pages that count are those that are no holes.
//!
//! The file may be the one that the guest was restored from and still maps, so it is never emptied
//! if it has the right size.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use turnstile_devices::page_set::{PAGE_SIZE, PageSet};

use super::memory::{History, PausedRam, ZEROES};
use crate::kvm::KvmVm;
use crate::memory::pagemap::{self, data_pages};

impl History {
    /// Writes all of the memory, or what has changed since the last snapshot or the restore.
    ///
    /// # Safety
    ///
    /// Nothing may write to the VM's RAM meanwhile.
    pub(super) unsafe fn write_over(
        &mut self,
        vm: &KvmVm,
        file: &File,
        wants_diff: bool,
    ) -> io::Result<()> {
        let ram = &vm.memory;
        // SAFETY: the caller vouches for the RAM.
        let paused = unsafe { PausedRam::new(ram) };
        self.collect_logs(vm)?;
        let len = (ram.page_count() * PAGE_SIZE) as u64;
        if file.metadata()?.len() != len {
            file.set_len(0)?;
            file.set_len(len)?;
        }
        if wants_diff && self.has_base {
            for span in self.maybe_changed(vm)?.into_iter().flat_map(|run| ram.spans(run)) {
                file.write_all_at(paused.bytes(&span), span.file_offset())?;
            }
            return Ok(());
        }
        let stale = PageSet::new(ram.page_count());
        for run in data_pages(file, ram.page_count())? {
            stale.insert(run);
        }
        for run in paused.write(&self.maybe_in_use(vm)?, file)? {
            stale.remove(run);
        }
        stale.runs().into_iter().try_for_each(|run| clear(file, run))
    }

    /// Without a log, that is every page that the guest has touched or given back.
    fn maybe_changed(&self, vm: &KvmVm) -> io::Result<Vec<Range<usize>>> {
        let ram = &vm.memory;
        if let Some(dirty) = &self.dirty {
            return Ok(dirty.runs());
        }
        let pages = pagemap::touched(ram)?;
        for run in ram.discarded().runs() {
            pages.insert(run);
        }
        Ok(plugged_runs(&pages, vm))
    }

    fn maybe_in_use(&self, vm: &KvmVm) -> io::Result<Vec<Range<usize>>> {
        let ram = &vm.memory;
        let pages = pagemap::touched(ram)?;
        if self.page_server.is_some() {
            pages.insert(0..ram.page_count());
        }
        for layer in &self.layers {
            for run in data_pages(&layer.file, ram.page_count())? {
                pages.insert(run);
            }
        }
        Ok(plugged_runs(&pages, vm))
    }
}

/// Leaves out the memory that the guest has not plugged. Reading that could commit all of it.
fn plugged_runs(pages: &PageSet, vm: &KvmVm) -> Vec<Range<usize>> {
    let mut next = 0;
    for present in vm.ram_in_slots() {
        pages.remove(next..present.start);
        next = present.end;
    }
    pages.remove(next..vm.memory.page_count());
    pages.runs()
}

fn clear(file: &File, pages: Range<usize>) -> io::Result<()> {
    let offset = |page: usize| (page * PAGE_SIZE) as u64;
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match fallocate(file, flags, offset(pages.start), offset(pages.len())) {
        Err(Errno::OPNOTSUPP) => {}
        outcome => return Ok(outcome?),
    }
    for page in pages {
        file.write_all_at(ZEROES, offset(page))?;
    }
    Ok(())
}
