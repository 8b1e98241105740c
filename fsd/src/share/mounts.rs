//! The mounts below the shared directory, and flushing each of them.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, FileType, Mode, OFlags, Statx, StatxAttributes};

use super::Share;
use super::host::{self, path_of};
use super::nodes::Inode;

/// The files that are mounted on files, and may have been written since the last sync.
///
/// Only a directory can be a file system of its own to the guest, so no `FUSE_SYNCFS` names these.
#[derive(Default)]
pub(super) struct MountedFiles {
    by_mount: Mutex<HashMap<u64, MountedFile>>,
}

struct MountedFile {
    node: u64,
    /// An `O_PATH` descriptor, as one that is open for writing would keep the file from being run.
    fd: OwnedFd,
}

impl MountedFiles {
    /// Remembers the file that `fd` is open on for writing, if that is a mount.
    pub fn note_writer(&self, inode: &Inode, stat: &Statx, fd: &OwnedFd) -> io::Result<()> {
        if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            let file = MountedFile { node: inode.id, fd: host::HostFile::behind(fd)?.fd };
            self.lock().insert(stat.stx_mnt_id, file);
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, MountedFile>> {
        self.by_mount.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Share {
    /// Whether the guest is to mount the file that it has found in `dir` as a file system of its own.
    pub(super) fn is_submount(&self, dir: &Inode, stat: &Statx) -> bool {
        self.announces_submounts.load(Relaxed)
            && host::kind(stat) == FileType::Directory
            && self.nodes().is_other_file_system(dir.id, stat)
    }

    /// Flushes the whole file system on which a node lies.
    pub fn sync(&self, node: u64) -> io::Result<()> {
        if self.options.read_only {
            return Ok(());
        }
        let files = self.sync_mounted_files();
        fs::syncfs(self.reopen(&self.inode(node)?, OFlags::RDONLY)?)?;
        files
    }

    fn sync_mounted_files(&self) -> io::Result<()> {
        let mut result = Ok(());
        self.mounted_files.lock().retain(|_, file| {
            let opened =
                fs::open(path_of(&file.fd), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
            if let Err(errno) = opened.and_then(fs::fsync) {
                result = Err(errno.into());
            }
            // A file that the guest has forgotten must be opened again before its next write.
            self.nodes().contains(file.node)
        });
        result
    }
}
