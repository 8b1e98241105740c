//! The mounts below the shared directory, and flushing each of them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, FileType, Mode, OFlags, Statx};

use super::host::{self, HostFile, path_of};
use super::nodes::Inode;
use super::{Share, acl};

/// On which of the guest's file systems a file lies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum GuestMount {
    /// The one that the guest has mounted by the share's tag.
    Top,
    /// The file is a directory that the guest mounts as a file system of its own.
    SubmountRoot,
    Submount,
}

/// The mounts that are no file systems of their own to the guest, so that no `FUSE_SYNCFS` names
/// them, and that may have been written since the last one.
#[derive(Default)]
pub(super) struct HiddenMounts {
    /// `O_PATH` descriptors by mount ID. One that was open for writing would keep a program from
    /// being run.
    roots: Mutex<HashMap<u64, OwnedFd>>,
}

impl HiddenMounts {
    pub fn add(&self, root: impl AsFd, stat: &Statx) -> io::Result<()> {
        self.roots().insert(stat.stx_mnt_id, root.as_fd().try_clone_to_owned()?);
        Ok(())
    }

    fn roots(&self) -> MutexGuard<'_, HashMap<u64, OwnedFd>> {
        self.roots.lock().unwrap_or_else(PoisonError::into_inner)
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
        self.hidden_mounts.roots().retain(|_, root| {
            // One that the guest has forgotten is added again before its next write.
            let is_in_use = host::stat(&root).is_ok_and(|stat| self.nodes().knows(&stat));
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
