//! `flock` and `fcntl` locks, which the server takes on the host's files for the guest.
//!
//! No call here waits. A request that has to is kept by its queue, which tries it again. The locks
//! belong to the server's descriptors, so they end with it.

mod ofd;
mod ranges;
mod saved;
mod table;

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use fuse_backend_rs::abi::fuse_abi::{FileLock, InHeader, LK_FLOCK, LkIn};
use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;

use self::ranges::{Lock, LockKind};
use self::table::{HolderId, Table, Waiter};
use super::{OpenFile, Share};

/// Linux's virtio-fs driver never sends `FUSE_INTERRUPT`, so Turnstile's PID 1 does that job by reading
/// these xattrs (`guest/init/src/lock_waits.rs`). A number ends each name.
const FIND_WAIT: &str = "trusted.turnstile.lock_wait.";
const INTERRUPT: &str = "trusted.turnstile.interrupt.";

#[derive(Default)]
pub(super) struct Locks {
    table: Mutex<Table>,
    /// Counts the changes that may have freed a lock.
    changes: AtomicU64,
}

impl Locks {
    pub fn clear(&self) {
        *self.table() = Table::default();
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        turnstile_sys::lock(&self.table)
    }

    fn count_change(&self) {
        self.changes.fetch_add(1, Relaxed);
    }
}

/// A `FUSE_SETLKW` whose lock another has.
pub(crate) struct LockWait {
    request: LkIn,
    waiter: Arc<Waiter>,
}

impl LockWait {
    pub fn is_interrupted(&self) -> bool {
        self.waiter.is_interrupted.load(Relaxed)
    }

    pub fn interrupt(&self) {
        self.waiter.is_interrupted.store(true, Relaxed);
    }
}

/// Takes, changes or releases an open file's `flock`, and notes what the file holds afterwards.
fn flock(file: &OpenFile, kind: LockKind) -> io::Result<()> {
    let operation = match kind {
        LockKind::Read => FlockOperation::NonBlockingLockShared,
        LockKind::Write => FlockOperation::NonBlockingLockExclusive,
        LockKind::Unlock => FlockOperation::NonBlockingUnlock,
    };
    let result = fs::flock(&file.fd, operation);
    match result {
        Ok(()) => file.flock.store(kind.as_raw(), Relaxed),
        // Linux gives the old lock up before it tries for the new one.
        Err(Errno::AGAIN) => file.flock.store(libc::F_UNLCK, Relaxed),
        Err(_) => {}
    }
    Ok(result?)
}

impl Share {
    /// `FUSE_GETLK`.
    pub fn test_lock(&self, request: &LkIn) -> io::Result<FileLock> {
        let file = self.file(request.fh)?;
        let id = HolderId { file: file.id, owner: request.owner };
        Ok(self.locks.table().test(id, &Lock::from_fuse(&request.lk)?, &file.fd)?.to_fuse())
    }

    /// `FUSE_SETLK`. Fails with `EAGAIN` if another has the lock.
    pub fn set_lock(&self, request: &LkIn) -> io::Result<()> {
        let file = self.file(request.fh)?;
        let lock = Lock::from_fuse(&request.lk)?;
        if request.lk_flags & LK_FLOCK == 0 {
            let id = HolderId { file: file.id, owner: request.owner };
            self.locks.table().set(id, lock, request.fh, || self.open_for_locks(&file))?;
        } else {
            flock(&file, lock.kind)?;
        }
        if lock.kind != LockKind::Unlock {
            self.expire_cached_data(&file.inode);
        }
        if lock.kind != LockKind::Write {
            self.locks.count_change();
        }
        Ok(())
    }

    /// `FUSE_SETLKW`. Returns nothing if the lock has been taken.
    pub fn set_lock_or_wait(
        &self,
        header: &InHeader,
        request: &LkIn,
    ) -> io::Result<Option<LockWait>> {
        if self.try_lock(request)? {
            return Ok(None);
        }
        let id = HolderId { file: self.file(request.fh)?.id, owner: request.owner };
        let lock = Lock::from_fuse(&request.lk)?;
        let is_flock = request.lk_flags & LK_FLOCK != 0;
        let mut table = self.locks.table();
        if !is_flock && table.would_deadlock(id, lock) {
            return Err(Errno::DEADLK.into());
        }
        let wanted = if is_flock { None } else { Some((id, lock)) };
        let waiter = Arc::new(Waiter {
            unique: header.unique,
            thread: header.pid,
            is_interrupted: AtomicBool::new(false),
            wanted,
        });
        table.add_waiter(&waiter);
        Ok(Some(LockWait { request: *request, waiter }))
    }

    /// Returns whether the lock has been taken now.
    pub fn retry_lock(&self, wait: &LockWait) -> io::Result<bool> {
        if wait.is_interrupted() {
            return Err(Errno::INTR.into());
        }
        self.try_lock(&wait.request)
    }

    /// `FUSE_INTERRUPT`. Only a request that waits for a lock takes long enough to heed it.
    pub fn interrupt(&self, unique: u64) {
        for waiter in self.locks.table().waiters().filter(|waiter| waiter.unique == unique) {
            waiter.is_interrupted.store(true, Relaxed);
        }
    }

    /// Returns the value of an xattr by which PID 1 finds or interrupts a wait, if `name` is one and
    /// there is such a wait.
    pub(super) fn serve_lock_xattr(&self, name: &CStr) -> Option<Vec<u8>> {
        let name = name.to_str().ok()?;
        if let Some(unique) = name.strip_prefix(INTERRUPT) {
            self.interrupt(unique.parse().ok()?);
            return Some(Vec::new());
        }
        let thread: u32 = name.strip_prefix(FIND_WAIT)?.parse().ok()?;
        let waiter = self.locks.table().waiters().find(|waiter| waiter.thread == thread)?;
        Some(waiter.unique.to_string().into_bytes())
    }

    /// Changes whenever this guest may have freed a lock.
    pub fn lock_changes(&self) -> u64 {
        self.locks.changes.load(Relaxed)
    }

    /// A process loses its `fcntl` locks on a file when it closes any descriptor for that file.
    pub(super) fn release_process_locks(&self, file: &OpenFile, owner: u64) {
        if self.locks.table().release(HolderId { file: file.id, owner }) {
            self.locks.count_change();
        }
    }

    /// Releases the locks that belong to the open file description `handle`, which the guest has
    /// closed. Each process that used it has lost its own locks by then, so all that are left are
    /// the description's.
    pub(super) fn release_description_locks(&self, file: &OpenFile, handle: u64, has_flock: bool) {
        let mut table = self.locks.table();
        let mut freed = has_flock;
        for id in table.holders_through(file.id, handle) {
            freed |= table.release(id);
        }
        drop(table);
        if has_flock {
            // Closing the descriptor does the same, but a request in flight may keep that open.
            // If this fails, the close still frees the lock.
            let _ = fs::flock(&file.fd, FlockOperation::NonBlockingUnlock);
        }
        if freed {
            self.locks.count_change();
        }
    }

    fn try_lock(&self, request: &LkIn) -> io::Result<bool> {
        match self.set_lock(request) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// A writer's descriptor is readable too if it can be, since write locks cannot move to another.
    fn open_for_locks(&self, file: &OpenFile) -> io::Result<(OwnedFd, OFlags)> {
        if file.access == OFlags::WRONLY
            && let Ok(fd) = self.reopen(&file.inode, OFlags::RDWR)
        {
            return Ok((fd, OFlags::RDWR));
        }
        Ok((self.reopen(&file.inode, file.access)?, file.access))
    }
}
