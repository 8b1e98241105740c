//! The guest's own mounts of containers' roots and volumes.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx, syncfs};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind_recursive, mount_remount, unmount};

use super::protocol::WritableMount;
use crate::mount_flags::{Restrictions, TreeRestrictions};

/// A container's writable file systems, by where it has them. They are open from before its start,
/// since syncfs(2) reports only the errors that come after the open.
pub struct WritableMounts(Vec<(String, File)>);

/// Linux mounts a submount of virtio-fs where it is first used, with a new superblock. Using it
/// here, outside any container's namespace, gives all containers one cache and one set of sockets.
pub fn mount(path: &Path, restrictions: &TreeRestrictions) -> Result<()> {
    restrict(path, restrictions.top).context("cannot set the mount's flags")?;
    for (below, restrictions) in &restrictions.below {
        match restrict(&path.join(below), *restrictions) {
            // The container cannot reach it either.
            Err(Errno::NOENT | Errno::ACCESS | Errno::PERM) => {}
            result => result.with_context(|| {
                format!("cannot set the flags of the mount {}", below.display())
            })?,
        }
    }
    Ok(())
}

pub fn unmount_all(path: &Path) -> Result<()> {
    while unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    // The host keeps a file open for as long as the guest remembers it.
    Ok(fs::write("/proc/sys/vm/drop_caches", "2")?)
}

pub fn mount_disk(node: &Path, target: &Path, restrictions: Restrictions) -> Result<()> {
    // The runtime makes the root read-only if need be, once it has made its mount points.
    let flags = restrictions.flags() - MountFlags::RDONLY;
    fs::create_dir_all(target)?;
    rustix::mount::mount(node, target, "ext4", flags, c"noinit_itable")
        .context("cannot mount the container's disk, which takes a kernel with ext4 built in")
}

pub fn unmount_disk(target: &Path) -> Result<()> {
    unmount(target, UnmountFlags::empty())?;
    Ok(fs::remove_dir(target)?)
}

fn restrict(path: &Path, restrictions: Restrictions) -> rustix::io::Result<()> {
    let status = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?;
    // A single file is no submount.
    if !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        mount_bind_recursive(path, path)?;
    }
    mount_remount(path, MountFlags::BIND | restrictions.flags(), c"")
}

impl WritableMounts {
    pub fn open(mounts: &[WritableMount]) -> Result<Self> {
        let mut files = Vec::new();
        for WritableMount { destination, source } in mounts {
            // A mount below a volume may be a socket or a device, or out of reach. It holds no data.
            if !source.is_dir() && !source.is_file() {
                continue;
            }
            let file = match File::open(source) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => continue,
                opened => opened.with_context(|| format!("cannot open {destination}"))?,
            };
            files.push((destination.clone(), file));
        }
        Ok(Self(files))
    }

    /// Syncs every mount, and returns the first failure.
    pub fn sync(self) -> Result<()> {
        let mut outcome = Ok(());
        for (destination, file) in self.0 {
            let synced = syncfs(file).map_err(io::Error::from);
            outcome = outcome
                .and(synced.with_context(|| format!("the last sync of {destination} failed")));
        }
        outcome
    }
}
