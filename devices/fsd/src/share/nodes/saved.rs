//! Nodes in a saved session.
//!
//! A restore opens no file for a node. It cannot know the node's mount ID and device number either,
//! which differ from one server to the next. The node learns them when one of its names is first
//! followed, if that leads to a file with its inode number, type and birth.

use std::ffi::CStr;
use std::io;
use std::sync::{Arc, Weak};

use fuse_backend_rs::api::filesystem::ROOT_ID;
use rustix::fs::{FileType, Statx};

use super::{Generation, Inode, Key, MAX_DEPTH, MAX_NAMES, MAX_NODES, Name, Node, Nodes};
use crate::share::host::{self, HostFile};
use crate::share::scope::Scope;
use crate::state::{self, GuestMount, Identity, Path, Reader, Writer, damaged};

/// The mount in the key of a restored node whose file has yet to be found. That key's device is
/// the node's [device tag](Nodes::device_tag).
const UNBOUND: u64 = u64::MAX;

/// The limit of `PATH_MAX`. File systems allow less.
const MAX_NAME_BYTES: usize = 4096;

pub(in crate::share) fn identity_of(stat: &Statx) -> Identity {
    identity(Key::of(stat), Generation::of(stat))
}

fn identity(key: Key, generation: Generation) -> Identity {
    Identity { kind: generation.kind.as_raw_mode(), inode: key.inode, birth: generation.birth }
}

impl Nodes {
    pub fn next_id(&self) -> u64 {
        self.next
    }

    /// Writes all nodes but the root.
    pub fn save(&self, state: &mut Writer<'_>) -> io::Result<()> {
        for (&id, node) in self.nodes.iter().filter(|(id, _)| **id != ROOT_ID) {
            let device_tag = match node.key.mount {
                UNBOUND => node.key.device,
                _ => self.device_tag(node.key.device),
            };
            state.write_item(&state::Node {
                id,
                lookups: node.lookups,
                identity: identity(node.key, node.generation),
                device_tag,
                names: node.names.clone(),
                mount: node.mount,
                mtime: (&node.mtime).into(),
            })?;
        }
        state.end_list()
    }

    /// There must be no node but the root. `next` is the ID of the next new one.
    pub fn restore(&mut self, state: &mut Reader<'_>, next: u64) -> io::Result<()> {
        self.next = next;
        let mut keys = Vec::new();
        while let Some(saved) = state.read_item::<state::Node>()? {
            let id = saved.id;
            if self.nodes.len() >= MAX_NODES || id <= ROOT_ID || id >= next {
                return Err(damaged("a node is out of range"));
            }
            let node = restored_node(saved)?;
            keys.push((node.key, id));
            if self.nodes.insert(id, node).is_some() {
                return Err(damaged("a node comes twice"));
            }
        }
        // A set is built much faster from all its members at once.
        self.by_key.append(&mut keys.into_iter().collect());
        Ok(())
    }

    /// The nodes that have no name, and keep a descriptor instead.
    pub fn nameless(&self) -> impl Iterator<Item = u64> {
        let is_nameless = |node: &Node| node.names.is_empty() && node.kept.is_some();
        let nodes =
            self.nodes.iter().filter(move |(id, node)| **id != ROOT_ID && is_nameless(node));
        nodes.map(|(&id, _)| id)
    }

    pub fn contains(&self, id: u64) -> bool {
        self.nodes.contains_key(&id)
    }

    /// The paths by which a node was reached, latest first.
    pub fn paths(&self, id: u64) -> Vec<Path> {
        if id == ROOT_ID {
            return vec![Path::new()];
        }
        let Some(node) = self.nodes.get(&id) else { return Vec::new() };
        node.names.iter().rev().filter_map(|(dir, name)| self.path_to((*dir, name))).collect()
    }

    pub fn scope_at(&self, path: &Path) -> Scope {
        let mut scope = self.privileged_path.scope_of_root();
        for name in path {
            scope = self.privileged_path.scope_below(scope, Some(name));
        }
        scope
    }

    /// Makes `file`, which was found at `path`, that of the restored node `id`.
    pub fn adopt(&mut self, id: u64, file: HostFile, path: &Path) -> Inode {
        let scope = self.scope_at(path);
        self.bind(id, &file.stat, scope);
        let inode = self.hold_restored(id, file, scope);
        if id != ROOT_ID {
            self.cache(id);
        }
        inode
    }

    /// Makes `copy`, which has no name, the file of the restored node `id`.
    pub fn adopt_copy(&mut self, id: u64, copy: HostFile, scope: Scope) -> Inode {
        self.refresh(id, &copy.stat);
        if let Some(node) = self.nodes.get_mut(&id) {
            node.names.clear();
            node.scope = scope;
        }
        self.hold_restored(id, copy, scope)
    }

    /// Parts a node from its file for good. A lookup of that file makes a new node.
    pub fn make_stale(&mut self, id: u64) {
        if id != ROOT_ID
            && let Some(node) = self.nodes.get_mut(&id)
        {
            self.by_key.remove(&(node.key, id));
            self.cached.remove(&node.cache_key);
            node.names.clear();
            node.kept = None;
            node.path_fd = Weak::new();
        }
    }

    /// Binds the restored nodes that may be those of `file`, which has been found under `name`.
    pub(super) fn bind_candidates(&mut self, name: Name<'_>, file: &HostFile) {
        let key = |device| Key { mount: UNBOUND, inode: file.stat.stx_ino, device };
        let candidates = self.by_key.range((key(0), 0)..=(key(u64::MAX), u64::MAX));
        let candidates: Vec<u64> = candidates.map(|&(_, id)| id).collect();
        for id in candidates {
            if self.has_name(id, name) {
                self.bind_if_same(id, name, &file.stat);
            } else if !file.may_split {
                // The file may be a hard link of the node's. If the node is stale, it is not.
                let _ = self.path_fd(id);
            }
        }
    }

    /// Binds a restored node, if its `name` still leads to its file.
    pub(super) fn bind_if_same(&mut self, id: u64, name: Name<'_>, stat: &Statx) {
        if let Some(node) = self.nodes.get(&id)
            && node.key.mount == UNBOUND
            && identity(node.key, node.generation) == identity_of(stat)
            && let Some(dir) = self.nodes.get(&name.0)
        {
            self.bind(id, stat, self.privileged_path.scope_below(dir.scope, Some(name.1)));
        }
    }

    /// The scope is never taken from the state, which could otherwise grant privileges.
    fn bind(&mut self, id: u64, stat: &Statx, scope: Scope) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if node.key.mount == UNBOUND {
            node.scope = scope;
            self.device_tags.entry(Key::of(stat).device).or_insert(node.key.device);
            self.refresh(id, stat);
        }
    }

    fn hold_restored(&mut self, id: u64, file: HostFile, scope: Scope) -> Inode {
        match self.nodes.get_mut(&id) {
            Some(node) if id != ROOT_ID => {
                node.generation = Generation::of(&file.stat);
                let path_fd = node.hold(file.fd);
                node.inode(id, path_fd)
            }
            // The root has its descriptor, and a guest may forget a node before it closes the file.
            _ => Node::new(&file.stat, scope, GuestMount::Top).inode(id, Arc::new(file.fd)),
        }
    }

    fn path_to(&self, (mut dir, name): (u64, &CStr)) -> Option<Path> {
        let mut path = vec![name.to_owned()];
        while dir != ROOT_ID {
            let (parent, name) = self.nodes.get(&dir)?.names.last()?;
            if path.len() >= MAX_DEPTH {
                return None;
            }
            path.push(name.clone());
            dir = *parent;
        }
        path.reverse();
        Some(path)
    }
}

fn restored_node(saved: state::Node) -> io::Result<Node> {
    let Identity { kind, inode, birth } = saved.identity;
    let kind = FileType::from_raw_mode(kind);
    let max_names = if kind == FileType::Directory { 1 } else { MAX_NAMES };
    let is_valid = |name: &CStr| host::is_entry_name(name) && name.count_bytes() <= MAX_NAME_BYTES;
    if saved.names.len() > max_names || !saved.names.iter().all(|(_, name)| is_valid(name)) {
        return Err(damaged("a node has a name that no file can have"));
    }
    Ok(Node {
        key: Key { mount: UNBOUND, inode, device: saved.device_tag },
        generation: Generation { kind, birth },
        lookups: saved.lookups,
        names: saved.names,
        path_fd: Weak::new(),
        kept: None,
        cache_key: 0,
        scope: Scope::Outside,
        mount: saved.mount,
        mtime: saved.mtime.into(),
    })
}
