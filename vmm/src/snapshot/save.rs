//! Writes a VM into files that are open already.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use log::debug;
use serde::{Deserialize, Serialize};
use turnstile_sys as sys;

use super::SNAPSHOT;
use super::draft::SnapshotDraft;
use super::folder::Snapshot;
use super::memory::{History, NewLayer};
use super::restore::Restore;
use super::state::{STATE_FILE, SavedGuest, SavedLayer, State};
use crate::arch::Platform;
use crate::config::VmConfig;
use crate::config::image::scratch;
use crate::device_manager::DeviceManager;
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::kvm::KvmVm;
use crate::memory::Layer;
use crate::pause::PauseClient;
use crate::vcpu::Registers;

/// The newest layer of the memory. Older ones have a number after the name.
const MEMORY_FILE: &str = "memory";

pub(super) const WRITE: &str = "write the snapshot";

/// How [`Vm::snapshot_with`](crate::Vm::snapshot_with) takes a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct SnapshotOptions {
    diff: bool,
    pub(crate) stop: bool,
}

impl SnapshotOptions {
    /// Writes only the memory that has changed since the VM's last snapshot, or since its restore.
    /// The rest is linked from that one, so the new snapshot is whole by itself.
    ///
    /// From its first diff on a VM tracks what is written, which makes the later ones quick. The
    /// guest then runs on 4 KiB pages, and faults once for each that it writes after a snapshot.
    pub fn diff(self, diff: bool) -> Self {
        Self { diff, ..self }
    }

    /// Stops the VM once the snapshot is in its place. The guest runs no instruction in between.
    pub fn stop(self, stop: bool) -> Self {
        Self { stop, ..self }
    }
}

/// The parts of a VM that a snapshot is taken of.
pub(crate) struct SnapshotSource {
    pub(crate) config: VmConfig,
    pub(crate) guest: SavedGuest,
    pub(crate) vm: Arc<KvmVm>,
    pub(crate) registers: Registers,
    pub(crate) platform: Arc<Platform>,
    pub(crate) devices: Arc<DeviceManager>,
}

/// Takes one snapshot at a time, on its caller's thread.
pub(crate) struct Snapshotter {
    /// `None` once the VM has ended, so that its memory and its images go.
    live: Mutex<Option<(SnapshotSource, History)>>,
    ending: Arc<EndLatch>,
}

/// A snapshot whose files are written.
struct Written {
    layers: Vec<Layer>,
    kept: Vec<(String, File)>,
}

impl Snapshotter {
    pub(crate) fn new(source: SnapshotSource, history: History, ending: Arc<EndLatch>) -> Self {
        Self { live: Mutex::new(Some((source, history))), ending }
    }

    /// Waits for a snapshot that is being taken, and lets go of the VM.
    pub(crate) fn close(&self) {
        sys::lock(&self.live).take();
    }

    pub(crate) fn file_names(&self) -> Result<Vec<String>, Error> {
        self.with_vm(|source, _| source.file_names())
    }

    pub(crate) fn save(
        &self,
        pause: &PauseClient,
        files: &BTreeMap<String, File>,
        options: SnapshotOptions,
    ) -> Result<Vec<(String, File)>, Error> {
        self.with_vm(|source, history| {
            let mut hold = Some(pause.hold()?);
            let captured = self.capture(source, history, files, options.diff)?;
            // With `stop` the guest waits until the files are known to be good.
            if !options.stop {
                hold = None;
            }
            let written = captured.write(history, files).context(WRITE)?;
            for file in files.values() {
                file.sync_data().context(WRITE)?;
            }
            history.adopt(written.layers, source.vm.memory.page_count());
            if let Some(hold) = hold {
                hold.stay_paused();
            }
            debug!("the snapshot is on the disk");
            Ok(written.kept)
        })
    }

    /// Takes a snapshot to `dir`. With `stop`, the VM stays paused if that succeeds.
    pub(crate) fn save_to(
        &self,
        pause: &PauseClient,
        dir: &Path,
        options: SnapshotOptions,
    ) -> Result<(), Error> {
        let names = self.file_names()?;
        let draft = SnapshotDraft::create(dir)?;
        let was = pause.state();
        let kept = self.save(pause, &draft.create_files(&names)?, options)?;
        let published = draft.publish(kept);
        if published.is_err() && options.stop {
            pause.set(was)?;
        }
        published
    }

    /// Takes a snapshot into files without a name, which go with the last clone.
    pub(crate) fn fork(&self, pause: &PauseClient, count: usize) -> Result<Vec<Restore>, Error> {
        let files = self.with_vm(|source, history| {
            let mut files = BTreeMap::new();
            for name in source.file_names()? {
                // A tmpfs does for these files, so the warning of one is dropped.
                let file = scratch::create(0, name.as_ref(), &mut Vec::new());
                files.insert(name, file.context("create a temporary file")?);
            }
            let hold = pause.hold()?;
            let captured = self.capture(source, history, &files, false)?;
            drop(hold);
            let written = captured.write(history, &files).context(WRITE)?;
            files.extend(written.kept);
            Ok(files)
        })?;
        let snapshot = Arc::new(Snapshot::of_files(Path::new("of a fork"), &files)?);
        Ok((0..count).map(|_| Restore::new(Arc::clone(&snapshot), None)).collect())
    }

    /// The VM must have been asked to pause.
    fn capture(
        &self,
        source: &SnapshotSource,
        history: &mut History,
        files: &BTreeMap<String, File>,
        wants_diff: bool,
    ) -> Result<Captured, Error> {
        if !source.file_names()?.iter().all(|name| files.contains_key(name)) {
            return Err(Error::setting(SNAPSHOT, "the VM was not given all of its files"));
        }
        let mut kept = Vec::new();
        let state = self.capture_state(source, files, &mut kept)?;
        let memory_file = files[MEMORY_FILE].try_clone().context(WRITE)?;
        // SAFETY: the VM is paused, and cannot be resumed meanwhile.
        let layer = unsafe { history.capture(&source.vm, memory_file, wants_diff) };
        Ok(Captured { state, layer: layer.context(WRITE)?, kept })
    }

    /// Takes all but the memory. The VM must have been asked to pause.
    pub(super) fn capture_state(
        &self,
        source: &SnapshotSource,
        files: &BTreeMap<String, File>,
        kept: &mut Vec<(String, File)>,
    ) -> Result<State, Error> {
        // A VM that is ending does not pause.
        self.ending.check()?;
        Ok(State {
            id: u64::from_le_bytes(sys::random_bytes().context(WRITE)?),
            saved_at: Some(SystemTime::now()),
            config: source.config.clone(),
            guest: source.guest.clone(),
            kvm: source.registers.save().context("read the state of the vCPUs")?,
            platform: source.platform.save(),
            devices: source.devices.save(files, kept).context(WRITE)?,
            memory: Vec::new(),
            files: BTreeMap::new(),
        })
    }

    pub(super) fn with_vm<T>(
        &self,
        work: impl FnOnce(&SnapshotSource, &mut History) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match &mut *sys::lock(&self.live) {
            Some((source, history)) => work(source, history),
            None => Err(Error::Ended(self.ending.wait().clone())),
        }
    }
}

impl SnapshotSource {
    fn file_names(&self) -> Result<Vec<String>, Error> {
        let mut names = self.devices.snapshot_file_names().map_err(refusal)?;
        if let Some(id) = self.devices.first_added() {
            return Err(refusal(format!("{id} was added to the running guest; remove it first")));
        }
        names.extend([STATE_FILE, MEMORY_FILE].map(String::from));
        Ok(names)
    }
}

pub(super) fn refusal(reason: String) -> Error {
    Error::setting(SNAPSHOT, format!("this VM cannot be saved: {reason}"))
}

/// All that was taken from the paused VM. The state still lacks its lists of layers and files.
struct Captured {
    state: State,
    layer: NewLayer,
    kept: Vec<(String, File)>,
}

impl Captured {
    fn write(self, history: &History, files: &BTreeMap<String, File>) -> io::Result<Written> {
        let Self { mut state, mut layer, mut kept } = self;
        layer.finish()?;
        let layers = history.with(&layer);
        for (index, layer) in layers.iter().enumerate() {
            let mut name = MEMORY_FILE.to_owned();
            if index + 1 < layers.len() {
                name = format!("{MEMORY_FILE}.{index}");
                kept.push((name.clone(), layer.file.try_clone()?));
            }
            state.memory.push(SavedLayer::new(name, &layer.runs));
        }
        for (name, file) in files.iter().chain(kept.iter().map(|(name, file)| (name, file))) {
            state.files.insert(name.clone(), file.metadata()?.len());
        }
        state.files.remove(STATE_FILE);
        files[STATE_FILE].write_all_at(&state.encode()?, 0)?;
        Ok(Written { layers, kept })
    }
}
