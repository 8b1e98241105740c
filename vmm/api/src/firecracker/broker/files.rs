//! Opens the files that one request names.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use turnstile_devices::virtio::block::open_image_file;

use crate::firecracker::Action;
use crate::firecracker::config::*;
use crate::firecracker::errors::{advise, in_api_terms};
use crate::firecracker::state_file::StateFile;

/// Dropping this removes the files that it has created, unless the request has succeeded.
#[derive(Default)]
pub(super) struct RequestFiles {
    created: Vec<PathBuf>,
    state: Option<File>,
}

impl RequestFiles {
    pub(super) fn open(
        &mut self,
        action: &Action,
        config: &Config,
        image_dirs: &[PathBuf],
    ) -> Result<OwnedFd> {
        let (path, is_read_only) = match action {
            Action::Change(Change::Snapshot(create)) => return self.open_snapshot(create),
            Action::Set(Setting::Interface(interface)) => {
                let tap = interface.translate()?.open_tap();
                return Ok(tap.map_err(|error| in_api_terms(error.into()))?.into());
            }
            Action::Set(Setting::Drive(Drive { socket: Some(path), .. })) => {
                let socket = UnixStream::connect(path);
                return Ok(socket.with_context(|| format!("socket {}", path.display()))?.into());
            }
            Action::Set(Setting::Drive(Drive {
                path_on_host: Some(path), is_read_only, ..
            })) => (path, *is_read_only == Some(true)),
            Action::Set(Setting::Pmem(pmem)) => (&pmem.path_on_host, pmem.read_only),
            Action::Change(Change::Drive(DriveChange {
                drive_id,
                path_on_host: Some(path),
                ..
            })) => (path, config.drive(drive_id)?.is_read_only == Some(true)),
            _ => bail!("the request names no file"),
        };
        let image = open_image_file(path, is_read_only);
        let image = image.map_err(|error| anyhow!(advise(&error.to_string())))?;
        let is_allowed = |dir: &PathBuf| lies_in(dir, path, &image).unwrap_or(false);
        ensure!(
            image_dirs.is_empty() || image_dirs.iter().any(is_allowed),
            "it is in no --drive-dir"
        );
        Ok(image.into())
    }

    /// Returns the memory file. The state file is emptied first, so that an earlier snapshot there
    /// cannot be loaded with memory that is half written.
    fn open_snapshot(&mut self, create: &SnapshotCreate) -> Result<OwnedFd> {
        let state = self.create("snapshot_path", &create.snapshot_path)?;
        let memory = self.create("mem_file_path", &create.mem_file_path)?;
        let are_one = is_same_file(&state, &memory)?;
        ensure!(!are_one, "snapshot_path and mem_file_path are the same file");
        if state.metadata()?.len() > 0 {
            state.set_len(0).and_then(|()| state.sync_data()).context("snapshot_path")?;
        }
        self.state = Some(state);
        Ok(memory.into())
    }

    /// Opens a file for the owner alone, or as it is if it exists.
    fn create(&mut self, key: &str, path: &Path) -> Result<File> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_NONBLOCK);
        let opened = match options.clone().create_new(true).open(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                options.create(true).open(path)
            }
            created => created.inspect(|_| self.created.push(path.into())),
        };
        let name = || format!("{key} {}", path.display());
        let file = opened.with_context(name)?;
        ensure!(file.metadata()?.is_file(), "{} is no regular file", name());
        Ok(file)
    }

    pub(super) fn write_state(&mut self, config: &Config, machine: Vec<u8>) -> Result<()> {
        let mut file = self.state.take().context("no snapshot is being taken")?;
        let config = config.without_outputs();
        let bytes = StateFile { config, machine }.encode()?;
        file.write_all(&bytes).and_then(|()| file.sync_data()).context("snapshot_path")
    }

    pub(super) fn keep(&mut self) {
        self.created.clear();
    }
}

impl Drop for RequestFiles {
    fn drop(&mut self) {
        for path in &self.created {
            // The client has the error that matters.
            let _ = fs::remove_file(path);
        }
    }
}

/// Whether `file`, which was opened at `path`, lies beneath `dir`. It is looked up again from there,
/// since a guest that shares the directory could have swapped a link in for a moment.
fn lies_in(dir: &Path, path: &Path, file: &File) -> Result<bool> {
    let real = path.canonicalize()?;
    let relative = real.strip_prefix(dir.canonicalize()?)?;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let found = openat2(File::open(dir)?, relative, OFlags::PATH, Mode::empty(), resolve)?;
    is_same_file(&found.into(), file)
}

fn is_same_file(first: &File, second: &File) -> Result<bool> {
    let [first, second] = [first.metadata()?, second.metadata()?].map(|it| (it.dev(), it.ino()));
    Ok(first == second)
}
