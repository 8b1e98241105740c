//! What the guest may keep of what it has read.
//!
//! virtio-fs gives a server no way to recall anything. So in the default mode the guest keeps only
//! file data, and asks before each use whether the file's size or mtime has changed.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuse_backend_rs::api::filesystem::OpenOptions;
use rustix::fs::{FileType, Statx, StatxTimestamp};

use super::nodes::Inode;
use super::{Share, host};
use crate::Cache;

const DAY: Duration = Duration::from_hours(24);
const NANOSECONDS_PER_SECOND: u32 = 1_000_000_000;

/// Twice the longest tick of the clock with which Linux stamps files.
const TIMESTAMP_TICK: Duration = Duration::from_millis(20);

/// The same for a file system that keeps no fractions of a second, such as FAT.
const COARSE_TIMESTAMP_TICK: Duration = Duration::from_secs(4);

impl Share {
    /// How long the guest may trust a name.
    pub(super) fn entry_timeout(&self, inode: &Inode, stat: &Statx) -> Duration {
        match self.cache_mode(inode, stat) {
            Cache::Never | Cache::Auto => Duration::ZERO,
            Cache::Always => DAY,
        }
    }

    pub(super) fn attr_timeout(&self, inode: &Inode, stat: &Statx) -> Duration {
        match self.cache_mode(inode, stat) {
            Cache::Never => Duration::ZERO,
            // The host leaves these files alone, and a request before each write would undo the gain.
            Cache::Auto if self.guest_owns_sizes() => Duration::from_secs(1),
            // A file that is open may be locked at any moment, and must then be read afresh.
            Cache::Auto if inode.kind == FileType::RegularFile => Duration::ZERO,
            // Each lookup renews these, so this only spares the guest a second request after it.
            Cache::Auto => Duration::from_secs(1),
            Cache::Always => DAY,
        }
    }

    pub(super) fn file_caching(&self, inode: &Inode, stat: &Statx) -> OpenOptions {
        match self.cache_mode(inode, stat) {
            Cache::Never => OpenOptions::DIRECT_IO,
            Cache::Auto => OpenOptions::empty(),
            Cache::Always => OpenOptions::KEEP_CACHE,
        }
    }

    pub(super) fn directory_caching(&self) -> OpenOptions {
        match self.options.cache {
            Cache::Never | Cache::Auto => OpenOptions::empty(),
            Cache::Always => OpenOptions::KEEP_CACHE | OpenOptions::CACHE_DIR,
        }
    }

    /// Sees to it that the guest's next read of a file shows all that was written until now.
    pub(super) fn expire_cached_data(&self, inode: &Inode) {
        if self.options.cache == Cache::Auto
            && let Some(mtime) = self.nodes().mtime(inode.id)
        {
            mtime.expire();
        }
    }

    fn cache_mode(&self, inode: &Inode, stat: &Statx) -> Cache {
        // The guest may have another inode for such a file, and change the file through that.
        let may_split = || host::may_split(inode, stat);
        match self.options.cache {
            _ if self.guest_owns_sizes() && may_split() => Cache::Never,
            Cache::Always if may_split() => Cache::Auto,
            cache => cache,
        }
    }
}

/// A file's mtime as the guest sees it.
///
/// Two writes in one tick of the host's clock leave the same mtime. A guest that has read the file
/// between them would keep its data. When it takes a lock, it is shown a time one nanosecond later.
#[derive(Default)]
pub(super) struct ShownMtime {
    on_host: (i64, u32),
    added_ns: u32,
    /// Whether it was shown so early that a later write may have left it unchanged.
    is_racy: bool,
}

impl ShownMtime {
    /// Returns the nanoseconds to show for `mtime`.
    pub fn show(&mut self, mtime: &StatxTimestamp, now: SystemTime) -> u32 {
        let on_host = (mtime.tv_sec, mtime.tv_nsec);
        if on_host != self.on_host {
            *self = Self { on_host, ..Self::default() };
        }
        self.is_racy |= is_current_tick(mtime, now);
        mtime.tv_nsec.wrapping_add(self.added_ns) % NANOSECONDS_PER_SECOND
    }

    fn expire(&mut self) {
        if self.is_racy {
            self.is_racy = false;
            self.added_ns = self.added_ns.wrapping_add(1);
        }
    }
}

fn is_current_tick(mtime: &StatxTimestamp, now: SystemTime) -> bool {
    let Ok(now) = now.duration_since(UNIX_EPOCH) else { return true };
    let Ok(seconds) = u64::try_from(mtime.tv_sec) else { return false };
    let tick = if mtime.tv_nsec == 0 { COARSE_TIMESTAMP_TICK } else { TIMESTAMP_TICK };
    now.abs_diff(Duration::new(seconds, mtime.tv_nsec)) < tick
}
