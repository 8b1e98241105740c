//! The pages that a restored guest touches first. One restore records them, and later ones map them
//! before the guest runs, which saves an exit for each (as in REAP, ASPLOS 2021).
//!
//! A snapshot never changes, so the record lies in the user's cache, under the snapshot's ID.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use log::debug;
use serde::{Deserialize, Serialize};
use turnstile_devices::GuestRam;
use turnstile_devices::fault::{self, Intent};
use turnstile_devices::page_set::append_run;
use turnstile_devices::userfault::ExactFaults;
use turnstile_sys::{Event, wait_readable};

use crate::end::EndLatch;
use crate::kvm;
use crate::memory::pagemap::{self, Touch};

const VERSION: u32 = 1;

/// A record ends this long after it began, if neither the first command nor the VM has.
const MAX_RECORDING: Duration = Duration::from_secs(2);

/// Each restore copies the written pages, so a guest that fills its memory must not slow them all.
const MAX_WRITTEN_PAGES: usize = 8192;
const MAX_READ_PAGES: usize = 65536;

const MAX_FILE_LEN: u64 = 4 << 20;

/// The cache keeps the records of this many snapshots, those that were made last.
const MAX_RECORDS: usize = 1000;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct WorkingSet {
    version: u32,
    /// The first page and the end of each run.
    read: Vec<(usize, usize)>,
    written: Vec<(usize, usize)>,
}

/// The way to the record of a snapshot that has none yet. Every clone that starts meanwhile has one,
/// since any of them may stay idle. Each writes its record at the file's start, in one call.
#[derive(Debug)]
pub(crate) struct Recorder {
    file: File,
    exact_faults: Option<ExactFaults>,
}

/// A working set that the emulated host records in a directory of its own, on its way to the cache.
#[doc(hidden)]
#[derive(Debug)]
pub struct RelayedWorkingSet {
    pub(crate) recorder: Recorder,
    pub(crate) dir: PathBuf,
    pub(crate) id: u64,
}

impl RelayedWorkingSet {
    /// Takes the record, if there is a good one. The emulated host must have ended.
    pub fn collect(self) -> io::Result<()> {
        let is_file =
            self.dir.join(file_name(self.id)).symlink_metadata().is_ok_and(|it| it.is_file());
        if is_file && let Some(set) = WorkingSet::find(&self.dir, self.id) {
            self.recorder.write(&set)?;
        }
        Ok(())
    }
}

impl WorkingSet {
    /// Puts the record where [`find`](Self::find) looks for it.
    pub(crate) fn copy_to(&self, dir: &Path, id: u64) -> io::Result<()> {
        fs::write(dir.join(file_name(id)), serde_json::to_vec(self)?)
    }

    /// The record for the snapshot `id`, if there is a good one.
    pub(crate) fn find(dir: &Path, id: u64) -> Option<Self> {
        let mut bytes = Vec::with_capacity(32 << 10);
        let file = File::open(dir.join(file_name(id))).ok()?;
        file.take(MAX_FILE_LEN).read_to_end(&mut bytes).ok()?;
        // The end of a longer record may follow.
        let set = Self::deserialize(&mut serde_json::Deserializer::from_slice(&bytes)).ok()?;
        if set.version == VERSION { Some(set) } else { None }
    }

    pub(crate) fn read(&self) -> impl Iterator<Item = Range<usize>> {
        self.read.iter().map(|&(start, end)| start..end)
    }

    pub(crate) fn written(&self) -> impl Iterator<Item = Range<usize>> {
        self.written.iter().map(|&(start, end)| start..end)
    }

    /// Takes the host's page faults, in a guest that has yet to run.
    pub(crate) fn populate(&self, ram: &GuestRam) -> io::Result<()> {
        let written = self.written().map(|run| (run, Intent::Write));
        for (run, intent) in written.chain(self.read().map(|run| (run, Intent::Read))) {
            for span in ram.spans(run) {
                // SAFETY: the span is guest memory.
                unsafe { fault::populate(span.host, span.byte_len(), intent) }?;
            }
        }
        Ok(())
    }

    /// Has KVM map the pages, where it can. `vcpu` must have its saved state.
    pub(crate) fn map_for_guest(&self, ram: &GuestRam, vcpu: &VcpuFd) -> io::Result<()> {
        let mut runs: Vec<_> = self.written().chain(self.read()).collect();
        runs.sort_by_key(|run| run.start);
        let mut joined = Vec::new();
        for run in runs {
            append_run(&mut joined, run);
        }
        for span in joined.into_iter().flat_map(|run| ram.spans(run)) {
            kvm::prefault_for_guest(span.address.0..span.address.0 + span.byte_len() as u64, vcpu)?;
        }
        Ok(())
    }
}

impl Recorder {
    /// Returns `None` if the cache cannot be written.
    pub(crate) fn create(dir: &Path, id: u64) -> Option<Self> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            remove_oldest(dir)?;
            let path = dir.join(file_name(id));
            let file =
                File::options().create(true).write(true).truncate(false).mode(0o600).open(path)?;
            io::Result::Ok(Self { file, exact_faults: None })
        };
        create().inspect_err(|error| debug!("the working set is not recorded: {error}")).ok()
    }

    /// Must come before the guest runs. Where the host refuses, the record has the neighbours of each
    /// page that was read too.
    pub(crate) fn watch(&mut self, ram: &GuestRam) {
        let started = ExactFaults::start(ram);
        self.exact_faults =
            started.inspect_err(|error| debug!("the working set will be wide: {error}")).ok();
    }

    /// Waits until the guest has done its first work. With an agent, that is its first command, which
    /// raises `commands` as it starts and as it ends. Returns false if there was none.
    pub(crate) fn wait(commands: Option<&Event>, ending: &EndLatch) -> io::Result<bool> {
        let Some(commands) = commands else {
            wait_readable([ending.fd()], Some(MAX_RECORDING))?;
            return Ok(true);
        };
        wait_readable([commands.fd(), ending.fd()], None)?;
        let count = commands.take();
        if count == 1 {
            wait_readable([commands.fd(), ending.fd()], Some(MAX_RECORDING))?;
        }
        Ok(count > 0)
    }

    /// Notes the pages that have been touched. The thread must be allowed to read /proc.
    pub(crate) fn record(self, ram: &GuestRam) -> io::Result<()> {
        let mut read = Vec::new();
        let mut written = Vec::new();
        let mut read_left = MAX_READ_PAGES;
        let mut written_left = MAX_WRITTEN_PAGES;
        pagemap::scan(ram, 0..ram.page_count(), |page, touch| {
            let (runs, left) = match touch {
                Touch::Read => (&mut read, &mut read_left),
                Touch::Written => (&mut written, &mut written_left),
            };
            if *left > 0 {
                *left -= 1;
                append_run(runs, page..page + 1);
            }
        })?;
        let pairs = |runs: Vec<Range<usize>>| runs.iter().map(|run| (run.start, run.end)).collect();
        let set = WorkingSet { version: VERSION, read: pairs(read), written: pairs(written) };
        self.write(&set)
    }

    fn write(mut self, set: &WorkingSet) -> io::Result<()> {
        self.file.write_all(&serde_json::to_vec(set)?)
    }
}

fn file_name(id: u64) -> String {
    format!("{id:016x}")
}

fn remove_oldest(dir: &Path) -> io::Result<()> {
    let entries: Vec<_> = dir.read_dir()?.flatten().collect();
    if entries.len() >= MAX_RECORDS
        && let Some(oldest) =
            entries.iter().min_by_key(|entry| entry.metadata().and_then(|it| it.modified()).ok())
    {
        // Another restore may have removed it first.
        let _ = fs::remove_file(oldest.path());
    }
    Ok(())
}
