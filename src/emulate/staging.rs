//! The private directory on this host's disk in which the emulated host writes a snapshot, and
//! finds or records the working set of one that it restores.
//!
//! Nothing that is found there is trusted. It is copied out, never moved or linked, so the emulated
//! host keeps no way to a snapshot's folder.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, openat};
use tempfile::TempDir;
use turnstile_sys::descriptors::path_of;

use crate::control::NamedFiles;

/// The virtio-fs tag of the directory.
pub const TAG: &str = "staging";

/// The snapshot's folder in the directory.
pub const SNAPSHOT_FOLDER: &str = "snapshot";

const PARENT: &str = "/var/tmp";
const PREFIX: &str = "turnstile-emulated-";
const STATE_FILE: &str = "state";

/// No state that can be restored is as long, and the emulated host may offer a file of any size.
const MAX_STATE_BYTES: u64 = 256 << 20;

/// Dropping this removes the directory.
pub struct Staging {
    dir: TempDir,
    /// The directory, whose lock tells it from that of a run which was killed.
    _lock: File,
}

impl Staging {
    pub fn create() -> io::Result<Self> {
        let parent = std::env::var_os("TMPDIR").unwrap_or_else(|| PARENT.into());
        remove_abandoned(parent.as_ref());
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).permissions(fs::Permissions::from_mode(0o700));
        let dir = builder.tempdir_in(parent)?;
        let lock = File::open(dir.path())?;
        lock.lock()?;
        // Only this subdirectory is served, and its presence says that the lock has been taken.
        fs::create_dir(dir.path().join(TAG))?;
        Ok(Self { dir, _lock: lock })
    }

    /// The directory to serve to the emulated host.
    pub fn path(&self) -> PathBuf {
        self.dir.path().join(TAG)
    }

    /// Removes the directory now, though other threads may still hold this.
    pub fn remove(&self) {
        if let Err(error) = fs::remove_dir_all(self.dir.path()) {
            log::debug!("cannot remove {}: {error}", self.dir.path().display());
        }
    }

    /// The files that [`collect`](Self::collect) writes.
    pub fn file_names(&self) -> Vec<String> {
        vec![STATE_FILE.into()]
    }

    /// Writes the staged snapshot's state to its file among `files`, and returns its other files.
    /// Those have no name by then, so whoever publishes them must copy them.
    pub fn collect(&self, files: NamedFiles) -> io::Result<NamedFiles> {
        let path = self.path().join(SNAPSHOT_FOLDER);
        let staged = open_all(&path);
        fs::remove_dir_all(&path)?;
        let mut staged = staged?;
        let is_state = |(name, _): &(String, File)| name == STATE_FILE;
        let (_, from) =
            staged.swap_remove(staged.iter().position(is_state).ok_or(io::ErrorKind::NotFound)?);
        let (_, mut to) = files.into_iter().find(is_state).ok_or(io::ErrorKind::NotFound)?;
        io::copy(&mut from.take(MAX_STATE_BYTES), &mut to)?;
        for (name, file) in &staged {
            if file.metadata()?.nlink() > 0 {
                return Err(io::Error::other(format!("{name:?} has another name there")));
            }
        }
        Ok(staged)
    }
}

/// Opens every file of a folder, and follows no link.
fn open_all(path: &Path) -> io::Result<NamedFiles> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let folder = rustix::fs::open(path, flags | OFlags::DIRECTORY, Mode::empty())?;
    let mut files = Vec::new();
    for entry in path_of(&folder).read_dir()? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let file = File::from(openat(&folder, &name, flags, Mode::empty())?);
        if !file.metadata()?.is_file() {
            return Err(io::Error::other(format!("{name:?} is not a regular file")));
        }
        files.push((name, file));
    }
    Ok(files)
}

/// Clears up after this user's runs that were killed outright.
fn remove_abandoned(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry
                .metadata()
                .is_ok_and(|it| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw());
        if is_ours
            && entry.path().join(TAG).exists()
            && File::open(entry.path()).is_ok_and(|dir| dir.try_lock().is_ok())
        {
            // Another run may be removing it too.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
