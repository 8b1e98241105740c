//! The root file system that the layers so far add up to.
//!
//! Paths are resolved in this tree alone, so no `..` and no link can lead out of it.

use std::collections::{BTreeMap, HashSet};

use crate::erofs::{Attributes, Content, Directory, Extent, Inode, InodeId, MAX_NAME_LEN, ROOT};

/// Linux's own limit for one path.
const MAX_SYMLINKS: usize = 40;
/// Bounds the memory that a small but hostile layer can take. It allows some millions of files.
const MAX_METADATA_BYTES: usize = 1 << 30;
/// About what an inode or a directory entry takes, without the bytes that it points to.
const OVERHEAD_BYTES: usize = 100;

type Result<T> = std::result::Result<T, &'static str>;

/// What to do about a directory on a path that is not there.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    Stop,
    Create,
}

pub(super) struct Tree {
    inodes: Vec<Inode>,
    /// The entries that the current layer has made, and the directories above them, which its
    /// whiteouts must spare.
    fresh: HashSet<(InodeId, Box<[u8]>)>,
    /// The data of files that have lost their last name.
    unused: Vec<Extent>,
    metadata_bytes: usize,
}

/// An inode, and the entries that lead to it from the root.
struct Place {
    id: InodeId,
    trail: Vec<(InodeId, Box<[u8]>)>,
}

fn new_directory(parent: InodeId) -> Inode {
    let attributes = Attributes { permissions: 0o755, ..Attributes::default() };
    let content = Content::Directory(Directory { parent, entries: BTreeMap::new() });
    Inode { attributes, content, names: 0 }
}

impl Tree {
    pub(super) fn new() -> Self {
        let inodes = vec![new_directory(ROOT)];
        Self { inodes, fresh: HashSet::new(), unused: Vec::new(), metadata_bytes: 0 }
    }

    pub(super) fn inodes(&self) -> &[Inode] {
        &self.inodes
    }

    /// Ends a layer. Returns the data that it has made unreachable.
    pub(super) fn end_layer(&mut self) -> Vec<Extent> {
        self.fresh = HashSet::new();
        std::mem::take(&mut self.unused)
    }

    pub(super) fn child(&self, parent: InodeId, name: &[u8]) -> Option<InodeId> {
        self.inodes[parent].as_directory()?.entries.get(name).copied()
    }

    pub(super) fn names_in(&self, parent: InodeId) -> Vec<Box<[u8]>> {
        match self.inodes[parent].as_directory() {
            Some(directory) => directory.entries.keys().cloned().collect(),
            None => Vec::new(),
        }
    }

    /// Follows `path` and every link on it, to a file of any type.
    pub(super) fn find(&mut self, path: &[&[u8]]) -> Option<InodeId> {
        Some(self.walk(path, Missing::Stop).ok()?.id)
    }

    /// Follows `path` to a directory, and makes those that are missing, as `mkdir -p` does.
    pub(super) fn make_directories(&mut self, path: &[&[u8]]) -> Result<InodeId> {
        let place = self.walk(path, Missing::Create)?;
        self.fresh.extend(place.trail);
        Ok(place.id)
    }

    fn walk(&mut self, path: &[&[u8]], missing: Missing) -> Result<Place> {
        let mut pending: Vec<Box<[u8]>> = path.iter().rev().map(|&name| name.into()).collect();
        let mut place = Place { id: ROOT, trail: Vec::new() };
        let mut symlinks = 0;
        while let Some(name) = pending.pop() {
            match &name[..] {
                b"" | b"." => continue,
                b".." => {
                    place.id = place.trail.pop().map_or(ROOT, |(parent, _)| parent);
                    continue;
                }
                _ => {}
            }
            let found = self.child(place.id, &name);
            let id = match (found, found.map(|id| &self.inodes[id].content)) {
                (_, Some(Content::Symlink(target))) => {
                    symlinks += 1;
                    if symlinks > MAX_SYMLINKS {
                        return Err("its path has a loop of symbolic links");
                    }
                    if target.starts_with(b"/") {
                        place = Place { id: ROOT, trail: Vec::new() };
                    }
                    pending.extend(target.rsplit(|&byte| byte == b'/').map(Box::from));
                    continue;
                }
                (Some(id), Some(Content::Directory(_))) => id,
                _ if missing == Missing::Stop => found.ok_or("it does not exist")?,
                (Some(_), _) if self.fresh.contains(&(place.id, name.clone())) => {
                    return Err("a parent of it is not a directory");
                }
                // As on overlayfs, a directory that a layer implies hides a lower file.
                _ => self.create(place.id, &name, new_directory(place.id))?,
            };
            place.trail.push((place.id, name));
            place.id = id;
        }
        Ok(place)
    }

    /// Gives the directory `name` its `attributes`. One that is there already keeps its entries.
    pub(super) fn put_directory(
        &mut self,
        parent: InodeId,
        name: &[u8],
        attributes: Attributes,
    ) -> Result<()> {
        let id = match self.child(parent, name) {
            Some(id) if self.inodes[id].as_directory().is_some() => id,
            _ => self.create(parent, name, new_directory(parent))?,
        };
        self.fresh.insert((parent, name.into()));
        self.set_attributes(id, attributes)
    }

    /// Adds `inode` in place of whatever has its name.
    pub(super) fn create(&mut self, parent: InodeId, name: &[u8], inode: Inode) -> Result<InodeId> {
        let target_len = match &inode.content {
            Content::Symlink(target) => target.len(),
            _ => 0,
        };
        self.charge(OVERHEAD_BYTES + target_len + inode.attributes.xattrs.len())?;
        let id = self.inodes.len();
        self.inodes.push(inode);
        self.link(parent, name, id)?;
        Ok(id)
    }

    /// Gives the inode `id` another name, in place of whatever has that name.
    pub(super) fn link(&mut self, parent: InodeId, name: &[u8], id: InodeId) -> Result<()> {
        if name.len() > MAX_NAME_LEN {
            return Err("a name on its path has more than 255 bytes");
        }
        self.charge(OVERHEAD_BYTES + 2 * name.len())?;
        // The count rises first, since the name may already be this inode's only one.
        self.inodes[id].names += 1;
        self.remove(parent, name);
        if let Content::Directory(directory) = &mut self.inodes[parent].content {
            directory.entries.insert(name.into(), id);
        }
        self.fresh.insert((parent, name.into()));
        Ok(())
    }

    /// Replaces an inode's attributes. A file keeps its extended attributes if none are given.
    pub(super) fn set_attributes(&mut self, id: InodeId, mut attributes: Attributes) -> Result<()> {
        self.charge(attributes.xattrs.len())?;
        let inode = &mut self.inodes[id];
        if attributes.xattrs.is_empty() && inode.as_directory().is_none() {
            attributes.xattrs = std::mem::take(&mut inode.attributes.xattrs);
        }
        inode.attributes = attributes;
        Ok(())
    }

    /// Removes an entry, with everything below it.
    pub(super) fn remove(&mut self, parent: InodeId, name: &[u8]) {
        let Content::Directory(directory) = &mut self.inodes[parent].content else { return };
        let mut pending = Vec::from_iter(directory.entries.remove(name));
        while let Some(id) = pending.pop() {
            let inode = &mut self.inodes[id];
            inode.names -= 1;
            match &mut inode.content {
                Content::File(extent) if inode.names == 0 => self.unused.push(*extent),
                Content::Directory(directory) => {
                    pending.extend(std::mem::take(&mut directory.entries).into_values());
                }
                _ => {}
            }
        }
    }

    /// Removes what lower layers have put at `names` in `parent`, and below them.
    pub(super) fn hide_lower(&mut self, parent: InodeId, names: Vec<Box<[u8]>>) {
        let mut pending: Vec<_> = names.into_iter().map(|name| (parent, name)).collect();
        while let Some(entry) = pending.pop() {
            let (parent, name) = &entry;
            if !self.fresh.contains(&entry) {
                self.remove(*parent, name);
            } else if let Some(id) = self.child(*parent, name) {
                pending.extend(self.names_in(id).into_iter().map(|name| (id, name)));
            }
        }
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.metadata_bytes += bytes;
        if self.metadata_bytes > MAX_METADATA_BYTES {
            return Err("the image has too many files: their names and attributes exceed 1 GiB");
        }
        Ok(())
    }
}
