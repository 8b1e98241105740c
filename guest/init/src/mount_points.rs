//! Finds places to mount on in a root that lacks them, and leaves the root as it was.
//!
//! A shared root's server makes up those at the top, so they are never missing here.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, mount_move};
use rustix::mount::{mount_remount, unmount};

use crate::hosts::Hosts;
use crate::mounts::NEW_ROOT;

#[derive(Default)]
pub struct MountPoints {
    /// The directories that were made in the user's file systems, oldest first.
    borrowed: Vec<PathBuf>,
    /// The directories that are covered by a likeness, only to hold mount points.
    frames: Vec<PathBuf>,
    hosts: Option<Hosts>,
}

impl MountPoints {
    /// Sees to it that the root, which is still at [`NEW_ROOT`], has these entries.
    pub fn provide_at_top(&mut self, names: &[&str]) -> Result<()> {
        let root = Path::new(NEW_ROOT);
        for name in names.iter().filter(|name| root.join(name).symlink_metadata().is_err()) {
            if fs::create_dir(root.join(name)).is_ok() {
                self.borrowed.push(Path::new("/").join(name));
            } else {
                let framed = frame(root).and_then(|()| fs::create_dir(root.join(name)));
                framed.context(format!("the root lacks /{name}"))?;
                self.frames.push("/".into());
            }
        }
        Ok(())
    }

    /// Sees to it that `target` is a directory.
    pub fn provide(&mut self, target: &Path) -> io::Result<()> {
        let Some(parent) = target.parent().filter(|_| !target.is_dir()) else { return Ok(()) };
        self.provide(parent)?;
        // Nobody keeps files in an empty /mnt, and other VMs may be using the same one.
        let is_spare = parent == Path::new("/mnt") && entries(parent).next().is_none();
        match (!is_spare).then(|| fs::create_dir(target)) {
            Some(Ok(())) => self.borrowed.push(target.to_owned()),
            // It is a file, or else the root, which cannot be covered any more.
            Some(Err(error))
                if error.kind() == ErrorKind::AlreadyExists || parent.parent().is_none() =>
            {
                return Err(error);
            }
            _ => {
                self.cover(parent)?;
                fs::create_dir(target)?;
            }
        }
        Ok(())
    }

    /// Covers `dir` with a likeness, which takes new entries until [`Self::make_mirrors_read_only`].
    pub fn cover(&mut self, dir: &Path) -> io::Result<()> {
        frame(dir)?;
        self.frames.push(dir.to_owned());
        Ok(())
    }

    pub fn provide_hosts(&mut self) -> Result<()> {
        self.hosts = Hosts::provide(self)?;
        Ok(())
    }

    pub fn withdraw_hosts(&mut self) -> Result<()> {
        self.hosts.take().map_or(Ok(()), Hosts::withdraw)
    }

    pub fn was_created(&self, dir: &str) -> bool {
        self.borrowed.iter().any(|borrowed| borrowed == Path::new(dir))
    }

    /// Once all are provided. A file that was written beside them would be lost.
    pub fn make_mirrors_read_only(&self) -> io::Result<()> {
        Ok(self.frames.iter().try_for_each(|dir| mount_remount(dir, MountFlags::RDONLY, ""))?)
    }

    /// Removes the directories that were made, unless they have gained files.
    pub fn remove_created(self) {
        for dir in self.borrowed.iter().rev() {
            while unmount(dir, UnmountFlags::DETACH).is_ok() {}
            let _ = fs::remove_dir(dir);
        }
    }
}

/// A directory that a server has made up cannot be listed.
fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

/// Covers `dir` with a likeness in memory, to which directories can be added.
fn frame(dir: &Path) -> io::Result<()> {
    let frame = Path::new("/dev/frame");
    fs::create_dir(frame)?;
    mount("tmpfs", frame, "tmpfs", MountFlags::empty(), c"mode=755")?;
    for entry in entries(dir) {
        let (original, likeness) = (entry.path(), frame.join(entry.file_name()));
        match entry.file_type()? {
            kind if kind.is_symlink() => {
                symlink(fs::read_link(original)?, likeness)?;
                continue;
            }
            kind if kind.is_dir() => fs::create_dir(&likeness)?,
            _ => drop(File::create(&likeness)?),
        }
        mount_bind_recursive(original, likeness)?;
    }
    mount_move(frame, dir)?;
    fs::remove_dir(frame)
}
