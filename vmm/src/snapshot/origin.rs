//! Keeps whoever has written a snapshot from choosing the paths that a restore opens.
//!
//! The VM's process, or the emulated host, may have been taken over by its guest. So the configuration
//! is sealed in a memfd before the guest runs, and put into the state from there. No sandboxed thread
//! can make or seal another.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use serde::{Deserialize, Serialize};
use turnstile_sys::descriptors;

use super::state::State;
use crate::config::VmConfig;

const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW);

/// Every path that a snapshot's state holds, as the VM was given it on this host.
#[doc(hidden)]
#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotOrigin {
    pub(crate) config: VmConfig,
    pub(crate) kernel: PathBuf,
}

impl SnapshotOrigin {
    /// A file that nobody can change, for [`Self::unseal`].
    pub fn seal(&self) -> io::Result<File> {
        let json = serde_json::to_vec(self)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(memfd_create(c"configuration", flags)?);
        file.write_all(&json)?;
        fcntl_add_seals(&file, SEALS)?;
        Ok(file)
    }

    pub fn unseal(file: &File) -> io::Result<Self> {
        if !fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS)) {
            return Err(io::Error::other("the VM's configuration is not sealed"));
        }
        Ok(serde_json::from_str(&io::read_to_string(descriptors::reopen(file)?)?)?)
    }

    /// Writes the state in `from` to the empty file `to`, with these paths in place of its own.
    pub(super) fn copy_state(&self, from: &File, to: &File) -> io::Result<()> {
        let mut state = State::read(from).map_err(io::Error::other)?;
        state.config.clone_from(&self.config);
        state.guest.kernel.clone_from(&self.kernel);
        to.write_all_at(&state.encode()?, 0)?;
        to.sync_data()
    }
}
