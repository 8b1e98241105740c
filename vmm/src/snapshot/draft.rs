//! A snapshot's folder while it is written: hidden beside its place, and then swapped in.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, RenameFlags, linkat, renameat_with};
use rustix::io::Errno;
use turnstile_devices::page_set::PAGE_SIZE;
use turnstile_sys::descriptors::path_of;

use super::SNAPSHOT;
use super::folder::{is_same_file, open_in};
use super::origin::SnapshotOrigin;
use super::state::{STATE_FILE, State, is_file_name};
use crate::error::Error;
use crate::memory::pagemap::data_pages;

/// The part of a snapshot's making that takes the right to create files. Dropping it leaves nothing.
#[doc(hidden)]
#[derive(Debug)]
pub struct SnapshotDraft {
    /// The place of the snapshot, as the user spelt it.
    given: PathBuf,
    target: PathBuf,
    hidden: PathBuf,
    /// The folder at `hidden`, which is locked.
    folder: File,
}

impl SnapshotDraft {
    /// Starts a snapshot that will be at `dir`. That must be missing, empty or an earlier snapshot.
    pub fn create(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let given = dir.as_ref();
        Self::start(given).map_err(|error| Error::file(SNAPSHOT, given, error))
    }

    fn start(given: &Path) -> io::Result<Self> {
        let target = match given.canonicalize() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => std::path::absolute(given)?,
            found => found?,
        };
        check_replaceable(&target)?;
        let mut name = OsString::from(".");
        name.push(target.file_name().ok_or(io::ErrorKind::InvalidFilename)?);
        name.push(".partial");
        let hidden = target.with_file_name(name);

        // A save that was killed has left its folder, which this one takes over.
        match DirBuilder::new().mode(0o700).create(&hidden) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let folder = lock_folder(&hidden)?;
        let metadata = folder.metadata()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other(format!("{} is another user's", hidden.display())));
        }
        folder.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        empty(&folder)?;
        Ok(Self { given: given.into(), target, hidden, folder })
    }

    /// Makes the empty files that [`Vm::snapshot_file_names`](crate::Vm::snapshot_file_names) has listed.
    pub fn create_files(&self, names: &[String]) -> Result<BTreeMap<String, File>, Error> {
        let create = |name: &String| Ok((name.clone(), create_file(&self.path(name)?)?));
        names.iter().map(create).collect::<io::Result<_>>().map_err(|error| self.error(error))
    }

    /// Replaces the state with a copy that has the paths of `origin`, and that the VM cannot reach.
    pub fn set_origin(&self, origin: &SnapshotOrigin) -> Result<(), Error> {
        let replace = || {
            let path = self.path(STATE_FILE)?;
            let written = File::open(&path)?;
            fs::remove_file(&path)?;
            origin.copy_state(&written, &create_file(&path)?)
        };
        replace().map_err(|error| self.error(error))
    }

    /// Adds the files that [`Vm::save`](crate::Vm::save) has returned, and puts the snapshot in its place.
    pub fn publish(mut self, kept: Vec<(String, File)>) -> Result<(), Error> {
        self.swap_in(kept).map_err(|error| self.error(error))
    }

    fn swap_in(&mut self, kept: Vec<(String, File)>) -> io::Result<()> {
        for (name, file) in kept {
            let path = self.path(&name)?;
            if let Err(error) = linkat(CWD, path_of(&file), CWD, &path, AtFlags::SYMLINK_FOLLOW) {
                log::debug!("`{name}` is copied, as it cannot be linked: {error}");
                copy_sparsely(&file, &create_file(&path)?)?;
            }
        }
        self.folder.sync_all()?;
        match rustix::fs::rename(&self.hidden, &self.target) {
            Err(Errno::NOTEMPTY | Errno::EXIST) => {
                let earlier = lock_folder(&self.target)?;
                check_replaceable(&self.target)?;
                renameat_with(CWD, &self.hidden, CWD, &self.target, RenameFlags::EXCHANGE)
                    .map_err(explain_rename)?;
                // The earlier snapshot now has the hidden name, and goes when this is dropped.
                self.folder = earlier;
            }
            renamed => renamed.map_err(explain_rename)?,
        }
        File::open(self.target.parent().unwrap_or(&self.target))?.sync_all()
    }

    /// The VM's process has chosen `name`, and that process is not trusted with paths.
    fn path(&self, name: &str) -> io::Result<PathBuf> {
        if !is_file_name(name) {
            return Err(io::Error::other(format!("the VM asks for a file named {name:?}")));
        }
        Ok(path_of(&self.folder).join(name))
    }

    fn error(&self, problem: impl Display) -> Error {
        Error::file(SNAPSHOT, &self.given, problem)
    }
}

impl Drop for SnapshotDraft {
    fn drop(&mut self) {
        if is_at(&self.folder, &self.hidden)
            && let Err(error) = empty(&self.folder).and_then(|()| fs::remove_dir(&self.hidden))
        {
            log::warn!("cannot remove {}: {error}", self.hidden.display());
        }
    }
}

/// Refuses a place whose contents a new snapshot would destroy, unless they are only a snapshot.
fn check_replaceable(dir: &Path) -> io::Result<()> {
    let names: Vec<_> = match dir.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?,
    };
    if names.is_empty() {
        return Ok(());
    }
    let Some(state) =
        open_in(File::open(dir)?, STATE_FILE).ok().and_then(|it| State::read(&it).ok())
    else {
        return Err(io::Error::other("it is neither empty nor a snapshot that can be read"));
    };
    for name in names {
        if name != STATE_FILE && !name.to_str().is_some_and(|name| state.files.contains_key(name)) {
            let problem = format!("`{}` is in it, and is no part of the snapshot", name.display());
            return Err(io::Error::other(problem));
        }
    }
    Ok(())
}

fn lock_folder(path: &Path) -> io::Result<File> {
    let folder =
        File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    match folder.try_lock() {
        // The holder of the lock may have published the folder just before it let go.
        Ok(()) if is_at(&folder, path) => Ok(folder),
        Err(TryLockError::Error(error)) => Err(error),
        _ => Err(io::Error::other("another snapshot is being written there")),
    }
}

fn is_at(folder: &File, path: &Path) -> bool {
    is_same_file(folder.metadata(), path.symlink_metadata())
}

fn empty(folder: &File) -> io::Result<()> {
    for entry in path_of(folder).read_dir()? {
        fs::remove_file(entry?.path())?;
    }
    Ok(())
}

fn create_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

fn copy_sparsely(from: &File, to: &File) -> io::Result<()> {
    const PAGES_PER_COPY: usize = 256;
    let len = from.metadata()?.len();
    let mut buffer = vec![0; PAGES_PER_COPY * PAGE_SIZE];
    for run in data_pages(from, usize::MAX)? {
        for first in run.clone().step_by(PAGES_PER_COPY) {
            let offset = (first * PAGE_SIZE) as u64;
            let left = usize::try_from(len.saturating_sub(offset)).unwrap_or(usize::MAX);
            let bytes = &mut buffer[..left.min(PAGES_PER_COPY.min(run.end - first) * PAGE_SIZE)];
            from.read_exact_at(bytes, offset)?;
            to.write_all_at(bytes, offset)?;
        }
    }
    to.set_len(len)?;
    to.sync_data()
}

fn explain_rename(error: Errno) -> io::Error {
    match error {
        Errno::BUSY | Errno::XDEV => io::Error::other("it is a mount point; name a folder in it"),
        Errno::INVAL => io::Error::other("this file system cannot swap folders; remove it first"),
        _ => error.into(),
    }
}
