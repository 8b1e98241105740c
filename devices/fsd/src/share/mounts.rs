//! The mounts below the shared directory, and flushing each of them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, FileType, Mode, OFlags, Statx};
use turnstile_sys::lock;

use super::host::{self, HostFile, path_of};
use super::nodes::{GuestMount, Inode};
use super::{Share, acl};

/// The mounts that are no file systems of their own to the guest, so that no `FUSE_SYNCFS` names
/// them, and that may have been written since the last one.
#[derive(Default)]
pub(super) struct HiddenMounts {
    /// `O_PATH` descriptors by mount ID. A descriptor that was open for writing would keep a
    /// program from being run.
    roots: Mutex<HashMap<u64, OwnedFd>>,
}

impl HiddenMounts {
    pub fn add(&self, root: impl AsFd, stat: &Statx) -> io::Result<()> {
        lock(&self.roots).insert(stat.stx_mnt_id, root.as_fd().try_clone_to_owned()?);
        Ok(())
    }
}

impl Share {
    /// Decides where a file that was found in `dir` is to lie.
    pub(super) fn place_in_guest(&self, dir: &Inode, file: &HostFile) -> io::Result<GuestMount> {
        let around =
            if dir.mount == GuestMount::Top { GuestMount::Top } else { GuestMount::Submount };
        if host::kind(&file.stat) != FileType::Directory
            || !self.announces_submounts.load(Relaxed)
            || !self.nodes().is_other_file_system(dir.id, &file.stat)
        {
            return Ok(around);
        }
        // Linux gives a submount no ACLs, which would be the greater loss on a mount that has them.
        if around == GuestMount::Top && acl::has_any(&file.fd) {
            self.hidden_mounts.add(&file.fd, &file.stat)?;
            return Ok(around);
        }
        Ok(GuestMount::SubmountRoot)
    }

    /// The nodes of the hidden mounts' roots.
    pub(super) fn hidden_mount_nodes(&self) -> Vec<u64> {
        let roots = lock(&self.hidden_mounts.roots);
        roots.values().filter_map(|root| self.nodes().node_of(&host::stat(root).ok()?)).collect()
    }

    /// Flushes the whole file system on which a node lies.
    pub fn sync(&self, node: u64) -> io::Result<()> {
        if self.options.read_only {
            return Ok(());
        }
        let hidden = self.sync_hidden_mounts();
        fs::syncfs(self.reopen(&self.inode(node)?, OFlags::RDONLY)?)?;
        hidden
    }

    fn sync_hidden_mounts(&self) -> io::Result<()> {
        let mut result = Ok(());
        lock(&self.hidden_mounts.roots).retain(|_, root| {
            // A mount that the guest has forgotten is added again before its next write.
            let is_in_use =
                host::stat(&root).is_ok_and(|stat| self.nodes().node_of(&stat).is_some());
            if let Err(errno) = sync_mount(root) {
                result = Err(errno.into());
            }
            is_in_use
        });
        result
    }
}

fn sync_mount(root: &OwnedFd) -> rustix::io::Result<()> {
    let opened = fs::open(path_of(root), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    match host::kind(&host::stat(root)?) {
        FileType::Directory => fs::syncfs(opened),
        _ => fs::fsync(opened),
    }
}
