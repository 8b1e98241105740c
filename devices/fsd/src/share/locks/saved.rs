//! Locks in a saved session.

use std::io;

use fuse_backend_rs::abi::fuse_abi::FileLock;
use rustix::fs::OFlags;

use super::ranges::{Lock, LockKind};
use super::table::HolderId;
use crate::share::{OpenFile, Share};
use crate::state::{Handle, RangeLock};

impl Share {
    /// The `fcntl` locks of the owners that came with `handle`.
    pub(in crate::share) fn saved_locks(&self, handle: u64, file: &OpenFile) -> Vec<RangeLock> {
        let table = self.locks.table();
        let mut saved = Vec::new();
        for id in table.holders_through(file.id, handle) {
            for lock in table.locks_of(id) {
                let FileLock { start, end, type_, pid } = lock.to_fuse();
                saved.push(RangeLock {
                    owner: id.owner,
                    pid,
                    kind: type_,
                    first: start,
                    last: end,
                });
            }
        }
        saved
    }

    /// Takes the locks of a handle that is open again. Returns false if another has one of them.
    pub(in crate::share) fn restore_locks(&self, handle: &Handle) -> io::Result<bool> {
        match self.take_saved_locks(handle) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn take_saved_locks(&self, handle: &Handle) -> io::Result<()> {
        let file = self.file(handle.number)?;
        match LockKind::from_raw(handle.flock)? {
            LockKind::Unlock => {}
            kind => super::flock(&file, kind)?,
        }
        for &RangeLock { owner, pid, kind, first, last } in &handle.locks {
            let lock = Lock::from_fuse(&FileLock { start: first, end: last, type_: kind, pid })?;
            // The owner may have taken its write locks through another handle.
            let open = || match lock.kind {
                LockKind::Write if file.access == OFlags::RDONLY => {
                    Ok((self.reopen(&file.inode, OFlags::RDWR)?, OFlags::RDWR))
                }
                _ => self.open_for_locks(&file),
            };
            self.locks.table().set(HolderId { file: file.id, owner }, lock, handle.number, open)?;
        }
        Ok(())
    }
}
