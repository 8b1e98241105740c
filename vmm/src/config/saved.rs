//! How the host's side of a device, such as its image or its server, goes into a snapshot and
//! comes out again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;
use turnstile_devices::virtio::VirtioHandle;
use turnstile_sys::descriptors;

use crate::error::Error;

/// The flag by which errors name a snapshot that is being restored.
pub(crate) const RESTORE: &str = "--restore";

/// Saves the host's side of one device.
pub(crate) trait Saver: Send + Sync {
    /// Why the device cannot be saved, if it cannot. This is asked before the VM is paused.
    fn refusal(&self) -> Option<String> {
        None
    }

    /// Whether [`Self::save`] needs [`SaveContext::file`].
    fn needs_file(&self) -> bool {
        false
    }

    /// Returns what [`SavedDevice::state`] will give. The VM is paused, and the thread may be in the
    /// sandbox, with the `save` rules of the device's policy.
    fn save(&self, context: &mut SaveContext<'_>) -> io::Result<serde_json::Value>;

    /// Unlocks an image that a restored VM will write to in its place, or locks it again.
    fn set_locked(&self, _device: &VirtioHandle, _is_locked: bool) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct SaveContext<'a> {
    pub(crate) id: &'a str,
    /// The device, which is suspended.
    pub(crate) device: &'a VirtioHandle,
    /// A new and empty file, whose name in the snapshot is the device's ID.
    pub(crate) file: Option<&'a File>,
    /// Files of an earlier snapshot that this one needs too, each with a name that starts with the
    /// device's ID and a dot. They must never change.
    pub(crate) kept: Vec<(String, File)>,
}

/// What a snapshot holds of the host's side of one device.
#[derive(Clone, Copy)]
pub(crate) struct SavedDevice<'a> {
    pub(crate) id: &'a str,
    /// The snapshot's folder, for errors.
    pub(crate) dir: &'a Path,
    pub(crate) state: &'a serde_json::Value,
    pub(crate) files: &'a BTreeMap<String, File>,
}

impl SavedDevice<'_> {
    /// What [`Saver::save`] returned.
    pub(crate) fn state<T: DeserializeOwned>(&self) -> Result<T, Error> {
        T::deserialize(self.state)
            .map_err(|error| self.error(format!("its state is damaged: {error}")))
    }

    /// Opens a file of the snapshot for reading. It has the size with which it was saved.
    pub(crate) fn open(&self, name: &str) -> Result<File, Error> {
        let file = self.files.get(name).ok_or_else(|| self.error(format!("it lacks `{name}`")))?;
        descriptors::reopen(file)
            .map_err(|error| self.error(format!("cannot open `{name}`: {error}")))
    }

    /// An error that names the snapshot and the device.
    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(RESTORE, self.dir, format!("{}: {problem}", self.id))
    }
}
