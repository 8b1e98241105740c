//! Directories for images on their way into or out of the store.
//!
//! Each is locked by the process that works in it, so one without a lock has been abandoned.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files::{self, Lock};
use crate::error::{InStore, Result};

/// The directory in which one image is downloaded and converted. Dropping it removes it.
pub(super) struct Staging {
    pub path: PathBuf,
    _lock: Lock,
}

impl Staging {
    /// Waits until no other process works on `name`, and takes over what a killed one has left.
    pub(super) fn acquire(area: &Path, name: &str) -> Result<Self> {
        let path = area.join(name);
        loop {
            files::create_directory(area)?;
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => result.in_store("create", &path)?,
            }
            match files::lock(&path) {
                Ok(lock) if lock.is_on(&path) => return Ok(Self { path, _lock: lock }),
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(error).in_store("lock", &path);
                }
                _ => log::debug!("another process has finished with {}", path.display()),
            }
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Removes the directories in `area` that nobody works in.
pub(super) fn sweep(area: &Path) {
    for entry in fs::read_dir(area).into_iter().flatten().flatten() {
        let path = entry.path();
        if let Some(lock) = Lock::try_new(&path)
            && lock.is_on(&path)
        {
            log::debug!("removing the abandoned {}", path.display());
            remove(&path);
        }
    }
}

/// A failure only costs space, and the next sweep tries again.
fn remove(path: &Path) {
    if let Err(error) = files::remove_directory(path) {
        log::warn!("{error}");
    }
}
