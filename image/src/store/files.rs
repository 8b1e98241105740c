//! File operations that the store's parts share.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use crate::error::{InStore, Result};

/// Makes a directory and its parents, for the user alone.
pub(super) fn create_directory(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).in_store("create", path)
}

/// Removes a directory with all that it holds, if it is there.
pub(super) fn remove_directory(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.in_store("remove", path),
    }
}

pub(super) fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).in_store("read", path),
    }
}

pub(super) fn write_synced(path: &Path, content: &[u8]) -> Result<()> {
    let mut file = File::create(path).in_store("create", path)?;
    file.write_all(content).and_then(|()| file.sync_all()).in_store("write", path)
}

pub(super) fn sync_directory(path: &Path) -> Result<()> {
    File::open(path).and_then(|directory| directory.sync_all()).in_store("sync", path)
}

/// Replaces a file, so that a reader or a crash finds the old one or the new. Needs the lock.
pub(super) fn replace(directory: &Path, name: &str, content: &[u8]) -> Result<()> {
    let path = directory.join(name);
    let new = directory.join(format!("{name}.new"));
    if let Err(error) = write_synced(&new, content) {
        // The first error says more, and the next change replaces the file anyway.
        let _ = fs::remove_file(&new);
        return Err(error);
    }
    fs::rename(&new, &path).in_store("replace", &path)?;
    sync_directory(directory)
}

/// Waits for the lock on `directory`, which is held until the result is dropped.
pub(super) fn lock(directory: &Path) -> io::Result<Lock> {
    let file = File::open(directory)?;
    while let Err(error) = file.lock() {
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(Lock(file))
}

/// An exclusive `flock`, which the kernel frees if the process is killed.
pub(super) struct Lock(File);

impl Lock {
    /// Takes the lock on `directory` if nobody has it.
    pub(super) fn try_new(directory: &Path) -> Option<Self> {
        let file = File::open(directory).ok()?;
        file.try_lock().ok()?;
        Some(Self(file))
    }

    /// Whether `path` is still the directory that was locked, which its last holder may remove.
    pub(super) fn is_on(&self, path: &Path) -> bool {
        match (self.0.metadata(), path.metadata()) {
            (Ok(held), Ok(current)) => held.ino() == current.ino(),
            _ => false,
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would leave the lock with any child that another thread has just forked.
        if let Err(error) = self.0.unlock() {
            log::debug!("cannot unlock a directory of the image store: {error}");
        }
    }
}

/// The bytes on disk of the files below `path`. Those that vanish meanwhile count as none.
pub(super) fn disk_usage(path: &Path) -> u64 {
    let mut bytes = 0;
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => bytes += disk_usage(&entry.path()),
            Ok(metadata) => bytes += metadata.blocks() * 512,
            Err(_) => {}
        }
    }
    bytes
}
