//! Who in the guest holds which `fcntl` locks, and who waits for one.
//!
//! The host's kernel decides every conflict. This table adds what it cannot know: the guest's
//! process IDs, and which waits form a circle.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::ofd;
use super::ranges::{Lock, LockKind, Ranges};
use crate::share::host::FileId;

/// The limit for all files together. Each range also takes memory of the host's kernel.
const MAX_RANGES: usize = 1 << 16;

/// A lock owner of the guest's, in one file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HolderId {
    pub file: FileId,
    /// A process, or an open file description.
    pub owner: u64,
}

struct Holder {
    /// A description of the file that is open only for this owner's locks.
    fd: OwnedFd,
    is_writable: bool,
    /// The handle through which the owner first took a lock.
    handle: u64,
    ranges: Ranges,
}

/// A request that waits for a lock. The waiter counts for as long as its `Arc` lives.
pub(super) struct Waiter {
    /// The number by which the guest interrupts the request.
    pub unique: u64,
    /// The ID of the thread in the guest.
    pub thread: u32,
    pub is_interrupted: AtomicBool,
    /// The lock that is awaited. Nothing for `flock`, whose deadlocks Linux does not detect either.
    pub wanted: Option<(HolderId, Lock)>,
}

#[derive(Default)]
pub(super) struct Table {
    holders: BTreeMap<HolderId, Holder>,
    range_count: usize,
    waiters: Vec<Weak<Waiter>>,
}

impl Table {
    /// Takes or releases a lock through the handle `handle`. `open` opens its file again.
    pub fn set(
        &mut self,
        id: HolderId,
        lock: Lock,
        handle: u64,
        open: impl FnOnce() -> io::Result<(OwnedFd, OFlags)>,
    ) -> io::Result<()> {
        let only_frees = lock.kind == LockKind::Unlock && !self.would_split(id, &lock);
        if self.range_count >= MAX_RANGES && !only_frees {
            return Err(Errno::NOLCK.into());
        }
        let needs_descriptor = match self.holders.get(&id) {
            None => lock.kind != LockKind::Unlock,
            Some(holder) => lock.kind == LockKind::Write && !holder.is_writable,
        };
        if needs_descriptor {
            let (fd, access) = open()?;
            self.replace_descriptor(id, fd, access != OFlags::RDONLY, handle)?;
        }
        let Some(holder) = self.holders.get_mut(&id) else { return Ok(()) };
        ofd::set(&holder.fd, &lock)?;
        self.range_count -= holder.ranges.locks().len();
        holder.ranges.apply(lock);
        self.range_count += holder.ranges.locks().len();
        Ok(())
    }

    /// Returns a lock that is in the way of `wanted`. `fd` is open on the file, and holds none.
    pub fn test(&self, id: HolderId, wanted: &Lock, fd: &OwnedFd) -> io::Result<Lock> {
        if let Some((_, conflict)) = self.conflicts(id, wanted).next() {
            return Ok(conflict);
        }
        ofd::test(self.holders.get(&id).map_or(fd, |holder| &holder.fd), wanted)
    }

    /// Returns whether the owner had any lock.
    pub fn release(&mut self, id: HolderId) -> bool {
        let Some(holder) = self.holders.remove(&id) else { return false };
        self.range_count -= holder.ranges.locks().len();
        // Closing the descriptor does the same, but on a FUSE file system only some time later.
        // If this fails, the close still frees the locks.
        let _ = ofd::set(&holder.fd, &Lock::UNLOCK_ALL);
        !holder.ranges.locks().is_empty()
    }

    /// The owners that came with `handle`.
    pub fn holders_through(&self, file: FileId, handle: u64) -> Vec<HolderId> {
        let holders = self.holders_of(file).filter(|(_, holder)| holder.handle == handle);
        holders.map(|(&id, _)| id).collect()
    }

    pub fn locks_of(&self, id: HolderId) -> &[Lock] {
        self.holders.get(&id).map_or(&[], |holder| holder.ranges.locks())
    }

    pub fn add_waiter(&mut self, waiter: &Arc<Waiter>) {
        self.waiters.retain(|waiter| waiter.strong_count() > 0);
        self.waiters.push(Arc::downgrade(waiter));
    }

    pub fn waiters(&self) -> impl Iterator<Item = Arc<Waiter>> {
        self.waiters.iter().filter_map(Weak::upgrade)
    }

    /// Whether `wanted` is held by an owner that waits, directly or through others, for this one.
    pub fn would_deadlock(&self, id: HolderId, wanted: Lock) -> bool {
        let waits: Vec<_> = self.waiters().filter_map(|waiter| waiter.wanted).collect();
        let mut pending = vec![(id, wanted)];
        let mut visited = HashSet::new();
        while let Some((waiting, wanted)) = pending.pop() {
            for (holder, _) in self.conflicts(waiting, &wanted) {
                if holder.owner == id.owner {
                    return true;
                }
                if visited.insert(holder.owner) {
                    pending.extend(waits.iter().filter(|(next, _)| next.owner == holder.owner));
                }
            }
        }
        false
    }

    /// A write lock needs a descriptor that is open for writing. The read locks move to that one
    /// before the old one closes, so they are held throughout.
    fn replace_descriptor(
        &mut self,
        id: HolderId,
        fd: OwnedFd,
        is_writable: bool,
        handle: u64,
    ) -> io::Result<()> {
        let Some(holder) = self.holders.get_mut(&id) else {
            self.holders.insert(id, Holder { fd, is_writable, handle, ranges: Ranges::default() });
            return Ok(());
        };
        for lock in holder.ranges.locks() {
            ofd::set(&fd, lock)?;
        }
        let old = std::mem::replace(&mut holder.fd, fd);
        holder.is_writable = is_writable;
        ofd::set(&old, &Lock::UNLOCK_ALL)
    }

    fn would_split(&self, id: HolderId, hole: &Lock) -> bool {
        let Some(holder) = self.holders.get(&id) else { return false };
        holder.ranges.locks().iter().any(|held| held.first < hole.first && hole.last < held.last)
    }

    fn conflicts(&self, id: HolderId, wanted: &Lock) -> impl Iterator<Item = (HolderId, Lock)> {
        let others = self.holders_of(id.file).filter(move |(other, _)| **other != id);
        others.filter_map(|(&other, holder)| Some((other, holder.ranges.conflict(wanted)?)))
    }

    fn holders_of(&self, file: FileId) -> impl Iterator<Item = (&HolderId, &Holder)> {
        self.holders.range(HolderId { file, owner: 0 }..=HolderId { file, owner: u64::MAX })
    }
}
