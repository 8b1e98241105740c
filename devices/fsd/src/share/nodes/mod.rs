//! The files that the guest knows by number.
//!
//! A guest remembers far more files than a process can keep open. So a node records the names by
//! which it was reached, and only the latest few keep a descriptor. The others are found again by
//! name, one component at a time and never through a link. If the host has moved one meanwhile,
//! the guest gets `ESTALE`, and looks its path up again.

mod saved;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use fuse_backend_rs::api::filesystem::ROOT_ID;
use rustix::fs::{FileType, Statx, makedev};
use rustix::io::{Errno, Result};
use rustix::process::Resource;

pub(super) use self::saved::identity_of;
use super::host::{self, HostFile};
use super::scope::{PrivilegedPath, Scope};
use super::shown_mtime::ShownMtime;
pub(super) use crate::state::GuestMount;

/// Descriptors that are kept only to save opening them again.
const MAX_CACHED: usize = 1024;

/// A node with more hard links forgets the oldest.
const MAX_NAMES: usize = 8;

/// As many inodes as a guest caches in some 10 GiB. A guest that never forgets any is stopped here.
const MAX_NODES: usize = 8 << 20;

/// The host can rename directories so that the remembered names form a circle.
const MAX_DEPTH: usize = 4096;

/// An `O_PATH` descriptor, which opens nothing: not a device, nor a FIFO, nor a link's target.
type PathFd = Arc<OwnedFd>;

/// A directory's node, and an entry in it.
pub(super) type Name<'a> = (u64, &'a CStr);

/// A node's file, which stays in reach for as long as this lives.
#[derive(Clone)]
pub(super) struct Inode {
    pub id: u64,
    /// The type that the file has on the host.
    pub kind: FileType,
    /// Whether set-ID bits, device nodes and capabilities reach the host here.
    pub privileged: bool,
    pub mount: GuestMount,
    path_fd: PathFd,
}

impl AsFd for Inode {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.path_fd.as_fd()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    mount: u64,
    inode: u64,
    device: u64,
}

impl Key {
    fn of(stat: &Statx) -> Self {
        let device = makedev(stat.stx_dev_major, stat.stx_dev_minor);
        Self { mount: stat.stx_mnt_id, device, inode: stat.stx_ino }
    }
}

/// Tells a file from a later one that was given its inode number.
#[derive(Clone, Copy, PartialEq)]
struct Generation {
    kind: FileType,
    birth: (i64, u32),
}

impl Generation {
    fn of(stat: &Statx) -> Self {
        match host::kind(stat) {
            // overlayfs gives a directory a new birth when anything below it changes.
            kind @ FileType::Directory => Self { kind, birth: (0, 0) },
            kind => Self { kind, birth: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec) },
        }
    }
}

struct Node {
    key: Key,
    generation: Generation,
    lookups: u64,
    /// The names by which the file was reached. The latest is last.
    names: Vec<(u64, CString)>,
    /// The descriptor, which lives while it is cached or the guest has the file open.
    path_fd: Weak<OwnedFd>,
    /// Keeps the descriptor while the node is cached, or has no name.
    kept: Option<PathFd>,
    /// The node's key in [`Nodes::cached`], if it is there.
    cache_key: u64,
    scope: Scope,
    mount: GuestMount,
    mtime: ShownMtime,
}

impl Node {
    fn new(stat: &Statx, scope: Scope, mount: GuestMount) -> Self {
        Self {
            key: Key::of(stat),
            generation: Generation::of(stat),
            lookups: 0,
            names: Vec::new(),
            path_fd: Weak::new(),
            kept: None,
            cache_key: 0,
            scope,
            mount,
            mtime: ShownMtime::default(),
        }
    }

    fn has_name(&self, name: Name<'_>) -> bool {
        self.names.iter().any(|known| (known.0, &*known.1) == name)
    }

    fn hold(&mut self, fd: OwnedFd) -> PathFd {
        let path_fd = Arc::new(fd);
        self.path_fd = Arc::downgrade(&path_fd);
        self.kept = Some(path_fd.clone());
        path_fd
    }

    fn inode(&self, id: u64, path_fd: PathFd) -> Inode {
        Inode {
            id,
            kind: self.generation.kind,
            privileged: self.scope == Scope::Inside,
            mount: self.mount,
            path_fd,
        }
    }
}

pub(super) struct Nodes {
    nodes: HashMap<u64, Node>,
    /// Several nodes have one key where [`HostFile::may_split`] holds.
    by_key: BTreeSet<(Key, u64)>,
    /// The nodes that keep a descriptor only to save opening it again, oldest first.
    cached: BTreeMap<u64, u64>,
    /// The keys of `cached` count up from 1.
    last_cache_key: u64,
    capacity: usize,
    /// The ID of the next node. No ID is used twice.
    next: u64,
    privileged_path: PrivilegedPath,
    root_device: u64,
    /// The tags that devices had in the session that was restored.
    device_tags: HashMap<u64, u64>,
}

impl Nodes {
    pub fn new(root: OwnedFd, privileged_path: PrivilegedPath) -> Result<Self> {
        let mut node =
            Node::new(&host::stat(&root)?, privileged_path.scope_of_root(), GuestMount::Top);
        node.hold(root);
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Ok(Self {
            root_device: node.key.device,
            device_tags: HashMap::new(),
            by_key: BTreeSet::from([(node.key, ROOT_ID)]),
            nodes: HashMap::from([(ROOT_ID, node)]),
            cached: BTreeMap::new(),
            last_cache_key: 0,
            capacity: usize::try_from(limit / 4).unwrap_or(usize::MAX).min(MAX_CACHED),
            next: ROOT_ID + 1,
            privileged_path,
        })
    }

    /// Forgets all but the root.
    pub fn clear(&mut self) {
        self.nodes.retain(|&id, _| id == ROOT_ID);
        self.by_key.retain(|&(_, id)| id == ROOT_ID);
        self.cached.clear();
        self.device_tags.clear();
    }

    /// The number that stands for a device in the inode numbers that the guest sees.
    pub fn device_tag(&self, device: u64) -> u64 {
        self.device_tags.get(&device).copied().unwrap_or(device ^ self.root_device)
    }

    /// The node of the file that `name` leads to, if the guest knows it.
    pub fn find(&mut self, name: Name<'_>, file: &HostFile) -> Option<u64> {
        self.bind_candidates(name, file);
        let key = Key::of(&file.stat);
        let mut under_another_name = None;
        for &(_, id) in self.by_key.range((key, 0)..=(key, u64::MAX)) {
            let node = self.nodes.get(&id)?;
            // While a descriptor holds the inode, its number cannot have passed to another.
            if node.generation != Generation::of(&file.stat) && node.path_fd.strong_count() == 0 {
                continue;
            }
            if node.has_name(name) {
                return Some(id);
            }
            under_another_name = Some(id);
        }
        if file.may_split { None } else { under_another_name }
    }

    /// Counts a lookup of `name`, if `stat` shows that it still leads to a node that has a descriptor.
    /// While that holds the inode, its number cannot have passed to another.
    pub fn remember_again(&mut self, name: Name<'_>, stat: &Statx) -> Option<Inode> {
        let key = Key::of(stat);
        for &(_, id) in self.by_key.range((key, 0)..=(key, u64::MAX)) {
            let node = self.nodes.get_mut(&id)?;
            if node.has_name(name)
                && node.generation == Generation::of(stat)
                && let Some(path_fd) = node.path_fd.upgrade()
            {
                node.lookups = node.lookups.saturating_add(1);
                return Some(node.inode(id, path_fd));
            }
        }
        None
    }

    /// Counts one lookup that found `file` in the directory `parent`. A temporary file has no name.
    /// `mount` counts only for a new node, as the guest would take a change for another file.
    pub fn remember(
        &mut self,
        parent: u64,
        name: Option<&CStr>,
        file: HostFile,
        mount: GuestMount,
    ) -> Result<Inode> {
        let parent_scope = self.nodes.get(&parent).ok_or(Errno::STALE)?.scope;
        let scope = self.privileged_path.scope_below(parent_scope, name);
        let id = match name.and_then(|name| self.find((parent, name), &file)) {
            Some(id) => id,
            None => self.insert(Node::new(&file.stat, scope, mount))?,
        };
        let node = self.nodes.get_mut(&id).ok_or(Errno::STALE)?;
        node.lookups = node.lookups.saturating_add(1);
        node.generation = Generation::of(&file.stat);
        if let Some(name) = name {
            self.add_name(id, (parent, name));
        }
        let node = self.nodes.get_mut(&id).ok_or(Errno::STALE)?;
        if let Some(path_fd) = node.path_fd.upgrade() {
            return Ok(node.inode(id, path_fd));
        }
        let path_fd = node.hold(file.fd);
        let inode = node.inode(id, path_fd);
        self.cache(id);
        Ok(inode)
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        if id == ROOT_ID {
            return;
        }
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.by_key.remove(&(node.key, id));
            self.cached.remove(&node.cache_key);
            self.nodes.remove(&id);
        }
    }

    /// Follows a file whose inode number or birth has changed, as when overlayfs copies it up.
    pub fn refresh(&mut self, id: u64, stat: &Statx) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.generation = Generation::of(stat);
        if node.key != Key::of(stat) {
            self.by_key.remove(&(node.key, id));
            node.key = Key::of(stat);
            self.by_key.insert((node.key, id));
        }
    }

    /// Whether `stat` describes a file on another mount or device than the directory `parent`.
    pub fn is_other_file_system(&self, parent: u64, stat: &Statx) -> bool {
        let Some(parent) = self.nodes.get(&parent) else { return false };
        let key = Key::of(stat);
        parent.key.mount != key.mount || parent.key.device != key.device
    }

    pub fn has_name(&self, id: u64, name: Name<'_>) -> bool {
        self.nodes.get(&id).is_some_and(|node| node.has_name(name))
    }

    pub fn is_nameless(&self, id: u64) -> bool {
        self.nodes.get(&id).is_some_and(|node| node.names.is_empty())
    }

    /// A node for the file that `stat` describes.
    pub fn node_of(&self, stat: &Statx) -> Option<u64> {
        let key = Key::of(stat);
        Some(self.by_key.range((key, 0)..=(key, u64::MAX)).next()?.1)
    }

    pub fn mtime(&mut self, id: u64) -> Option<&mut ShownMtime> {
        Some(&mut self.nodes.get_mut(&id)?.mtime)
    }

    pub fn add_name(&mut self, id: u64, name: Name<'_>) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if id == ROOT_ID || node.has_name(name) {
            return;
        }
        let was_nameless = node.names.is_empty();
        let room = if node.generation.kind == FileType::Directory { 1 } else { MAX_NAMES };
        if node.names.len() == room {
            node.names.remove(0);
        }
        node.names.reserve_exact(1);
        node.names.push((name.0, name.1.into()));
        if was_nameless && node.kept.is_some() {
            self.cache(id);
        }
    }

    /// `inode` was taken while the name still led to it, as the name may be its last.
    pub fn remove_name(&mut self, inode: Inode, name: Name<'_>) {
        let Some(node) = self.nodes.get_mut(&inode.id) else { return };
        node.names.retain(|known| (known.0, &*known.1) != name);
        if node.names.is_empty() {
            node.kept = Some(inode.path_fd);
        }
    }

    pub fn inode(&mut self, id: u64) -> Result<Inode> {
        let path_fd = self.path_fd(id)?;
        Ok(self.nodes.get(&id).ok_or(Errno::STALE)?.inode(id, path_fd))
    }

    /// The directory in which a node was last found.
    pub fn parent(&mut self, id: u64) -> Result<Inode> {
        let name = self.nodes.get(&id).and_then(|node| node.names.last());
        self.inode(name.ok_or(Errno::STALE)?.0)
    }

    fn insert(&mut self, node: Node) -> Result<u64> {
        if self.nodes.len() >= MAX_NODES {
            return Err(Errno::NOMEM);
        }
        let id = self.next;
        self.next += 1;
        self.by_key.insert((node.key, id));
        self.nodes.insert(id, node);
        Ok(id)
    }

    fn path_fd(&mut self, id: u64) -> Result<PathFd> {
        let node = self.nodes.get(&id).ok_or(Errno::STALE)?;
        if let Some(path_fd) = node.path_fd.upgrade() {
            return Ok(path_fd);
        }
        let mut result = Err(Errno::STALE);
        for (parent, name) in node.names.clone().iter().rev() {
            result = self.directory(*parent).and_then(|dir| self.reopen(id, &dir, (*parent, name)));
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Climbs to the nearest directory that has a descriptor, and comes down again.
    fn directory(&mut self, mut id: u64) -> Result<PathFd> {
        let mut steps = Vec::new();
        let mut dir = loop {
            if steps.len() >= MAX_DEPTH {
                return Err(Errno::STALE);
            }
            let node = self.nodes.get(&id).ok_or(Errno::STALE)?;
            if let Some(path_fd) = node.path_fd.upgrade() {
                break path_fd;
            }
            let (parent, name) = node.names.last().ok_or(Errno::STALE)?;
            steps.push((id, *parent, name.clone()));
            id = *parent;
        };
        for (id, parent, name) in steps.iter().rev() {
            dir = self.reopen(*id, &dir, (*parent, name))?;
        }
        Ok(dir)
    }

    fn reopen(&mut self, id: u64, dir: &PathFd, name: Name<'_>) -> Result<PathFd> {
        let file = match HostFile::find(dir, name.1) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Err(Errno::STALE),
            file => file?,
        };
        self.bind_if_same(id, name, &file.stat);
        let node = self.nodes.get_mut(&id).ok_or(Errno::STALE)?;
        if node.key != Key::of(&file.stat) || node.generation != Generation::of(&file.stat) {
            return Err(Errno::STALE);
        }
        let path_fd = node.hold(file.fd);
        self.cache(id);
        Ok(path_fd)
    }

    fn cache(&mut self, id: u64) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        self.cached.remove(&node.cache_key);
        self.last_cache_key += 1;
        node.cache_key = self.last_cache_key;
        self.cached.insert(node.cache_key, id);
        if self.cached.len() > self.capacity
            && let Some(oldest) =
                self.cached.pop_first().and_then(|(_, id)| self.nodes.get_mut(&id))
            && !oldest.names.is_empty()
        {
            oldest.kept = None;
        }
    }
}
