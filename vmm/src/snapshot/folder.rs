//! Opens a snapshot, and checks that it is whole.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, openat};
use turnstile_devices::page_set::PAGE_SIZE;
use turnstile_sys::descriptors;

use super::state::{STATE_FILE, State};
use crate::config::saved::{RESTORE, SavedDevice};
use crate::error::Error;
use crate::memory::Layer;

/// A snapshot with all of its files open, so that replacing or removing its folder does no harm.
#[derive(Debug)]
pub(crate) struct Snapshot {
    /// What errors call the snapshot.
    dir: PathBuf,
    pub(crate) state: State,
    files: BTreeMap<String, File>,
    pub(crate) layers: Vec<Layer>,
}

impl Snapshot {
    pub(super) fn open(dir: &Path) -> Result<Self, Error> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        loop {
            let folder = rustix::fs::open(dir, flags, Mode::empty())
                .map_err(|error| Error::file(RESTORE, dir, io::Error::from(error)))?;
            let folder = File::from(folder);
            let loaded = Self::load(dir, |name| open_in(&folder, name));
            // A new snapshot may have taken the folder's place, and emptied it meanwhile.
            if loaded.is_ok() || is_same_file(folder.metadata(), dir.metadata()) {
                return loaded;
            }
        }
    }

    /// A snapshot whose files have no folder.
    pub(super) fn of_files(name: &Path, files: &BTreeMap<String, File>) -> Result<Self, Error> {
        Self::load(name, |name| {
            descriptors::reopen(files.get(name).ok_or(io::ErrorKind::NotFound)?)
        })
    }

    /// A snapshot whose memory is all of one file, or is elsewhere.
    pub(super) fn of_parts(name: &Path, state: State, memory: Option<File>) -> Self {
        let bytes = usize::try_from(state.config.total_memory_bytes()).unwrap_or(usize::MAX);
        let all = 0..bytes / PAGE_SIZE;
        let layer = memory.map(|file| Layer { file: Arc::new(file), runs: vec![all] });
        Self { dir: name.into(), state, files: BTreeMap::new(), layers: Vec::from_iter(layer) }
    }

    fn load(dir: &Path, open: impl Fn(&str) -> io::Result<File>) -> Result<Self, Error> {
        let refuse = |problem: String| Error::file(RESTORE, dir, problem);
        let state = match open(STATE_FILE) {
            Ok(file) => State::read(&file).map_err(refuse)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(refuse("it is not a snapshot, as it has no `state`".into()));
            }
            Err(error) => return Err(refuse(format!("cannot open its `state`: {error}"))),
        };
        let mut files = BTreeMap::new();
        for (name, &saved_len) in &state.files {
            let opened = open(name).and_then(|file| Ok((file.metadata()?.len(), file)));
            let (len, file) =
                opened.map_err(|error| refuse(format!("cannot open its `{name}`: {error}")))?;
            if len != saved_len {
                return Err(refuse(format!(
                    "its `{name}` is damaged: it has {len} bytes, and was saved with {saved_len}"
                )));
            }
            files.insert(name.clone(), file);
        }
        let mut layers = Vec::new();
        for layer in &state.memory {
            let file = files.remove(&layer.file);
            let file = file.ok_or_else(|| refuse(format!("it uses `{}` twice", layer.file)))?;
            layers.push(Layer { file: Arc::new(file), runs: layer.runs() });
        }
        Ok(Self { dir: dir.into(), state, files, layers })
    }

    /// What the snapshot holds of the host's side of a device.
    pub(crate) fn device<'a>(&'a self, id: &'a str) -> Result<SavedDevice<'a>, Error> {
        let device = self.state.devices.get(id);
        let device = device.ok_or_else(|| self.error(format!("it has no state for {id}")))?;
        Ok(SavedDevice { id, dir: &self.dir, state: &device.host, files: &self.files })
    }

    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(RESTORE, &self.dir, problem)
    }
}

pub(super) fn is_same_file(first: io::Result<Metadata>, second: io::Result<Metadata>) -> bool {
    match (first, second) {
        (Ok(first), Ok(second)) => first.dev() == second.dev() && first.ino() == second.ino(),
        _ => false,
    }
}

pub(super) fn open_in(folder: impl AsFd, name: &str) -> io::Result<File> {
    // A FIFO in a file's place must not block the open.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(openat(folder, name, flags, Mode::empty())?.into())
}
