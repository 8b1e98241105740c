//! Finds places to mount on in a root that lacks them, and leaves the root as it was.
//!
//! A shared root's server makes up the mount points at the top, so they are never missing here.
//! Where no directory can be made, its parent is covered by a mirror: a tmpfs with the same entries.
//!
//! A directory is really made, and removed at shutdown, only in a writable image or below a real
//! directory of a writable share. A crash leaves those behind.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, mount_move};
use rustix::mount::{mount_remount, unmount};

use crate::remount::make_read_only;
use crate::sysfs::entries;

/// Where the root is mounted until PID 1 moves into it.
pub const NEW_ROOT: &str = "/sysroot";

#[derive(Default)]
pub struct MountPoints {
    /// The directories and empty files that were made in the user's file systems, oldest first.
    created: Vec<PathBuf>,
    /// The directories that are covered by a mirror, only to hold mount points.
    mirrors: Vec<PathBuf>,
    /// Where shares are mounted.
    shares: Vec<PathBuf>,
}

impl MountPoints {
    /// Ensures that the root, which is still at [`NEW_ROOT`], has these entries.
    pub fn provide_at_top(&mut self, names: &[&str]) -> Result<()> {
        let root = Path::new(NEW_ROOT);
        for name in names.iter().filter(|name| root.join(name).symlink_metadata().is_err()) {
            if fs::create_dir(root.join(name)).is_ok() {
                self.created.push(Path::new("/").join(name));
            } else {
                let mirrored = mirror(root).and_then(|()| fs::create_dir(root.join(name)));
                mirrored.context(format!("the root lacks /{name}"))?;
                self.mirrors.push("/".into());
            }
        }
        Ok(())
    }

    /// Ensures that `target` is a directory.
    pub fn provide(&mut self, target: &Path) -> io::Result<()> {
        if target.is_dir() {
            return Ok(());
        }
        let Some(parent) = target.parent() else { return Ok(()) };
        self.provide(parent)?;
        // Nobody keeps files in an empty /mnt, and other VMs may be using the same one.
        let is_spare = parent == Path::new("/mnt") && entries(parent).next().is_none();
        if !is_spare {
            match fs::create_dir(target) {
                Ok(()) => {
                    self.note_created(target);
                    return Ok(());
                }
                // The target is a file.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Err(error),
                // The root cannot be covered any more.
                Err(error) if parent.parent().is_none() => return Err(error),
                Err(_) => {}
            }
        }
        self.cover(parent)?;
        fs::create_dir(target)
    }

    /// Ensures that `target` is a file or a link.
    pub fn provide_file(&mut self, target: &Path) -> io::Result<()> {
        match target.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            Ok(_) => return Ok(()),
            Err(_) => {}
        }
        let Some(parent) = target.parent() else { return Ok(()) };
        self.provide(parent)?;
        match File::create_new(target) {
            Ok(_) => self.note_created(target),
            // The root cannot be covered any more.
            Err(error) if parent.parent().is_none() => return Err(error),
            Err(_) => {
                self.cover(parent)?;
                File::create_new(target)?;
            }
        }
        Ok(())
    }

    /// Mount points that are made in this share stay. Removing one would detach what other VMs have
    /// mounted on it.
    pub fn note_share(&mut self, target: &Path) {
        self.shares.push(target.to_owned());
    }

    fn note_created(&mut self, path: &Path) {
        if !self.shares.iter().any(|share| path.starts_with(share)) {
            self.created.push(path.to_owned());
        }
    }

    /// Covers `dir` with a mirror, which takes new entries until [`Self::make_mirrors_read_only`].
    pub fn cover(&mut self, dir: &Path) -> io::Result<()> {
        mirror(dir)?;
        self.mirrors.push(dir.to_owned());
        Ok(())
    }

    pub fn was_created(&self, dir: &str) -> bool {
        self.created.iter().any(|created| created == Path::new(dir))
    }

    /// Comes after the last mount point, because a file that was written to a mirror would be lost.
    pub fn make_mirrors_read_only(&self) -> io::Result<()> {
        for dir in &self.mirrors {
            mount_remount(dir, MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    /// Removes the mount points that were made. The writable `disks` that go with them are made
    /// read-only first, and leave the list.
    pub fn remove_created(self, disks: &mut Vec<PathBuf>) {
        for path in self.created.iter().rev() {
            let below: Vec<_> = disks.extract_if(.., |disk| disk.starts_with(path)).collect();
            make_read_only(&below);
            while unmount(path, UnmountFlags::DETACH).is_ok() {}
            let is_empty_file = path.metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
            // A directory that has gained files stays.
            let _ = if is_empty_file { fs::remove_file(path) } else { fs::remove_dir(path) };
        }
    }
}

/// Covers `dir` with a mirror.
fn mirror(dir: &Path) -> io::Result<()> {
    let staging = Path::new("/dev/mirror");
    fs::create_dir(staging)?;
    mount("tmpfs", staging, "tmpfs", MountFlags::empty(), c"mode=755")?;
    // A directory that a server has made up cannot be listed, and counts as empty.
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let copy = staging.join(entry.file_name());
        let kind = entry.file_type()?;
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy)?;
            continue;
        }
        if kind.is_dir() {
            fs::create_dir(&copy)?;
        } else {
            File::create(&copy)?;
        }
        mount_bind_recursive(entry.path(), copy)?;
    }
    mount_move(staging, dir)?;
    fs::remove_dir(staging)
}
