//! Tells a restored guest's page faults apart, by what the host now has behind each page.

use std::io;
use std::ops::Range;
use std::sync::Weak;

use turnstile_devices::GuestRam;
use turnstile_devices::page_set::PageSet;

use crate::kvm::KvmVm;
use crate::memory::pagemap::{self, Touch};
use crate::stats::Restore;

/// What a restore did before its guest ran.
pub(crate) enum RestoreStart {
    /// All of the snapshot's memory was copied.
    Copied,
    Mapped {
        is_recording: bool,
    },
    /// The memory was mapped, and these pages were faulted in.
    WorkingSet {
        read: Vec<Range<usize>>,
        written: Vec<Range<usize>>,
    },
}

pub(super) struct RestoreProbe {
    pub(super) ram: GuestRam,
    pub(super) vm: Weak<KvmVm>,
    pub(super) start: RestoreStart,
}

impl RestoreProbe {
    pub(super) fn read(&self) -> io::Result<Restore> {
        let described = |memory: &str, working_set: &str| Restore {
            memory: memory.into(),
            working_set: working_set.into(),
            ..Restore::default()
        };
        let was_mapped = PageSet::new(self.ram.page_count());
        let was_copied = PageSet::new(self.ram.page_count());
        let mut stats = match &self.start {
            RestoreStart::Copied => return Ok(described("copied", "none")),
            RestoreStart::Mapped { is_recording: true } => described("mapped", "recorded"),
            RestoreStart::Mapped { is_recording: false } => described("mapped", "none"),
            RestoreStart::WorkingSet { read, written } => {
                for run in read.iter().chain(written) {
                    was_mapped.insert(run.clone());
                }
                for run in written {
                    was_copied.insert(run.clone());
                }
                let working_set_pages = was_mapped.runs().iter().map(|run| run.len() as u64).sum();
                Restore { working_set_pages, ..described("mapped", "mapped") }
            }
        };
        let mut count = |page, touch| {
            let is_ready = if touch == Touch::Read { &was_mapped } else { &was_copied };
            if is_ready.contains(page) {
                return;
            }
            match touch {
                _ if !self.ram.maps_snapshot_at(page) => stats.fresh_pages += 1,
                Touch::Read => stats.read_pages += 1,
                Touch::Written => stats.copied_pages += 1,
            }
        };
        // Memory that may be plugged later can be a hundred times the rest.
        let vm = self.vm.upgrade().ok_or_else(|| io::Error::other("the VM is gone"))?;
        for pages in vm.ram_in_slots() {
            pagemap::scan(&self.ram, pages, &mut count)?;
        }
        Ok(stats)
    }
}
