//! Makes a snapshot that was taken on the emulated host name this host's files.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::state::State;
use crate::config::VmConfig;

/// Every path that a snapshot's state holds, as the VM was given it on this host.
#[doc(hidden)]
#[derive(Debug)]
pub struct SnapshotOrigin {
    pub(crate) config: VmConfig,
    pub(crate) kernel: PathBuf,
}

impl SnapshotOrigin {
    /// Writes the state in `from` to the empty file `to`, with these paths in place of its own.
    pub fn copy_state(&self, from: &File, to: &File) -> io::Result<()> {
        let mut state = State::read(from).map_err(io::Error::other)?;
        state.config.clone_from(&self.config);
        state.guest.kernel.clone_from(&self.kernel);
        to.write_all_at(&state.encode()?, 0)?;
        to.sync_data()
    }
}
