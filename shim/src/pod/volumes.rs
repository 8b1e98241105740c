//! The sources of a pod's bind mounts, as the guest has them.
//!
//! Two containers with one source share its sockets and its page cache, unless they mount different
//! directories of it, or the first has it read-only and the second does not. The host enforces `ro`
//! unless the pod has that source writable too.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::client::GuestClient;
use super::directory::{PodDirectory, Tree};
use super::export::Export;
use super::memory_volume;
use super::projection::{self, Projection};
use super::weak_map::WeakMap;
use crate::guest::VOLUMES;
use crate::guest::protocol::PodRequest;
use crate::mount_flags::{Restrictions, TreeRestrictions};
use crate::spec::Bind;

/// A source's mount, device and inode, and whether it is recursive, read-only, and so below too.
type Key = (u64, u64, u64, bool, [bool; 2]);

/// Containers that mount one source see one file system, so its locks and caches are shared.
#[derive(Default)]
pub struct Volumes {
    exports: WeakMap<Key, Export>,
    /// By the path of the export.
    projections: WeakMap<PathBuf, Projection>,
    name_count: AtomicU64,
}

pub enum Volume {
    Shared(Arc<Export>),
    Projected(Arc<Projection>),
    /// A mount in the guest of its own memory, which goes with the pod.
    Memory(PathBuf),
}

impl Volumes {
    pub fn open(
        &self,
        bind: Bind,
        client: &Arc<GuestClient>,
        directory: &Arc<PodDirectory>,
    ) -> Result<Volume> {
        if let Some(volume) = memory_volume::find(&bind.source)? {
            let target = self.new_path("/run/volumes");
            client.request(&PodRequest::MountMemory { volume, target: target.clone() })?;
            return Ok(Volume::Memory(target));
        }
        let source = bind.source.clone();
        let is_projected = projection::is_projected(&bind);
        let export = self.export(bind, client, directory)?;
        if !is_projected {
            return Ok(Volume::Shared(export));
        }
        let key = export.path().to_owned();
        let start = || Projection::start(client, source, export, self.new_path("/run/volumes"));
        Ok(Volume::Projected(self.projections.get(key, start)?))
    }

    fn export(
        &self,
        bind: Bind,
        client: &Arc<GuestClient>,
        directory: &Arc<PodDirectory>,
    ) -> Result<Arc<Export>> {
        let source = fs::metadata(&bind.source)?;
        let mount = statx(CWD, &bind.source, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
        let key = |read_only| (mount, source.dev(), source.ino(), bind.is_recursive, read_only);
        // What the guest can write anyway is left to its runtime to protect.
        let is_read_only = bind.is_read_only && !self.exports.has(&key([false; 2]));
        let is_read_only_below = is_read_only && bind.is_read_only_below;
        self.exports.get(key([is_read_only, is_read_only_below]), || {
            let restrictions = TreeRestrictions::of(&bind.source, bind.is_recursive)?;
            let tree = Tree::copy(&Bind { is_read_only, is_read_only_below, ..bind })?;
            Export::new(client, directory.attach(&self.new_path(VOLUMES), tree)?, restrictions)
        })
    }

    /// No name is used twice, since the guest may remember what was there.
    fn new_path(&self, parent: &str) -> PathBuf {
        Path::new(parent).join(self.name_count.fetch_add(1, Ordering::Relaxed).to_string())
    }
}

impl Volume {
    /// Where the volume is in the guest, and what it inherits from the host's mount.
    pub fn source(&self) -> (PathBuf, Restrictions) {
        match self {
            Self::Shared(export) => (export.path().into(), export.restrictions()),
            Self::Projected(copy) => (copy.path.clone(), copy.export.restrictions()),
            Self::Memory(path) => (path.clone(), Restrictions::default()),
        }
    }
}
