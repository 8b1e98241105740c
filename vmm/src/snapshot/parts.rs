//! A snapshot in two parts, as Firecracker's API has it: a state and a memory file.
//!
//! The caller keeps the configuration, and gives it again for the restore. Images are only named
//! by that, and stay where they are.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use super::folder::Snapshot;
use super::page_server::PageServer;
use super::restore::Restore;
use super::save::{Snapshotter, WRITE, refusal};
use super::state::State;
use crate::config::VmBuilder;
use crate::config::saved::RESTORE;
use crate::error::{Context, Error};
use crate::pause::PauseClient;

/// Where a snapshot in parts goes.
#[doc(hidden)]
pub trait SaveParts {
    /// The ID that the device with this ID will have after a restore. The two differ once a device
    /// before it has been removed.
    fn restored_id(&self, id: &str) -> String;

    /// Opens the memory file for reading and writing. It is asked for once the VM's state is in hand.
    fn open_memory(&mut self) -> io::Result<File>;

    /// Stores the state, once the memory is on the disk.
    fn write_state(&mut self, state: Vec<u8>) -> io::Result<()>;
}

/// Where a restored guest's memory comes from.
#[doc(hidden)]
#[derive(Debug)]
pub enum SavedMemory {
    File(File),
    /// A connection to a page-fault handler.
    Server(UnixStream),
}

impl Snapshotter {
    pub(crate) fn save_parts(
        &self,
        pause: &PauseClient,
        parts: &mut dyn SaveParts,
        wants_diff: bool,
    ) -> Result<(), Error> {
        self.with_vm(|source, history| {
            if let Some(id) = source.devices.snapshot_file_names().map_err(refusal)?.first() {
                return Err(refusal(format!("{id} needs more than the two files")));
            }
            let _hold = pause.hold()?;
            let mut state = self.capture_state(source, &BTreeMap::new(), &mut Vec::new())?;
            let devices = state.devices.into_iter();
            state.devices = devices.map(|(id, device)| (parts.restored_id(&id), device)).collect();

            let memory = parts.open_memory().context(WRITE)?;
            // SAFETY: the VM is paused, and cannot be resumed meanwhile.
            unsafe { history.write_over(&source.vm, &memory, wants_diff) }.context(WRITE)?;
            memory.sync_data().context(WRITE)?;
            parts.write_state(state.encode().context(WRITE)?).context(WRITE)?;
            history.start_interval(source.vm.memory.page_count());
            Ok(())
        })
    }
}

#[doc(hidden)]
impl Restore {
    /// `builder` has the saved VM's devices in their order, and gets its transport. Errors call the snapshot `name`.
    pub fn of_parts(
        mut builder: VmBuilder,
        name: &Path,
        state: &[u8],
        memory: SavedMemory,
    ) -> Result<Self, Error> {
        let refuse = |problem: String| Error::file(RESTORE, name, problem);
        let state = State::decode(state).map_err(refuse)?;
        builder.config.transport = state.config.transport;
        let config = &builder.config;
        let bytes = config.total_memory_bytes();
        if state.config.cpus != config.cpus || state.config.total_memory_bytes() != bytes {
            return Err(refuse("its state is that of another machine".into()));
        }
        let mut memory_file = None;
        let mut page_server = None;
        match memory {
            SavedMemory::Server(socket) => page_server = Some(PageServer::new(socket)),
            SavedMemory::File(file) => {
                let len = file.metadata().context("read the memory file")?.len();
                if len != bytes {
                    let problem = format!("its memory has {bytes} bytes, and the file {len}");
                    return Err(refuse(problem));
                }
                memory_file = Some(file);
            }
        }
        let snapshot = Arc::new(Snapshot::of_parts(name, state, memory_file));
        Ok(Self { builder, page_server, ..Self::new(snapshot, None) })
    }

    /// Has the guest's kvm-clock count the time that has passed since the snapshot was taken.
    pub fn advance_clock(self, advances_clock: bool) -> Self {
        Self { advances_clock, ..self }
    }
}
