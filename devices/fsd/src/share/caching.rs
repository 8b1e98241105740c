//! What the guest may keep of what it has read.
//!
//! virtio-fs gives a server no way to recall anything. So in the default mode the guest keeps only
//! file data, and asks before each use whether the file's size or mtime has changed.

use std::time::Duration;

use fuse_backend_rs::api::filesystem::OpenOptions;
use rustix::fs::{FileType, Statx};

use super::nodes::Inode;
use super::{Share, host};
use crate::Cache;

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_hours(24);

impl Share {
    /// How long the guest may trust a name.
    pub(super) fn entry_timeout(&self, inode: &Inode, stat: &Statx) -> Duration {
        match self.cache_mode(inode, stat) {
            Cache::Never | Cache::Auto => Duration::ZERO,
            Cache::Timed => SECOND,
            Cache::Always => DAY,
        }
    }

    pub(super) fn attr_timeout(&self, inode: &Inode, stat: &Statx) -> Duration {
        match self.cache_mode(inode, stat) {
            Cache::Never => Duration::ZERO,
            // The host leaves these files alone, and a request before each write would undo the gain.
            Cache::Auto if self.guest_owns_sizes() => SECOND,
            // A file that is open may be locked at any moment, and must then be read afresh.
            Cache::Auto if inode.kind == FileType::RegularFile => Duration::ZERO,
            // Each lookup renews these, so this only spares the guest a second request after it.
            Cache::Auto => SECOND,
            Cache::Timed => SECOND,
            Cache::Always => DAY,
        }
    }

    pub(super) fn file_caching(&self, inode: &Inode, stat: &Statx) -> OpenOptions {
        match self.cache_mode(inode, stat) {
            Cache::Never => OpenOptions::DIRECT_IO,
            Cache::Auto | Cache::Timed => OpenOptions::empty(),
            Cache::Always => OpenOptions::KEEP_CACHE,
        }
    }

    pub(super) fn directory_caching(&self) -> OpenOptions {
        match self.options.cache {
            Cache::Never | Cache::Auto | Cache::Timed => OpenOptions::empty(),
            Cache::Always => OpenOptions::KEEP_CACHE | OpenOptions::CACHE_DIR,
        }
    }

    /// Makes sure that the guest's next read of a file shows all that was written until now.
    pub(super) fn expire_cached_data(&self, inode: &Inode) {
        if matches!(self.options.cache, Cache::Auto | Cache::Timed)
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
            Cache::Timed | Cache::Always if may_split() => Cache::Auto,
            cache => cache,
        }
    }
}
