//! Applies a layer's entries to the tree (OCI image specification, "Image Layer Filesystem
//! Changeset"). Where that leaves a choice, Docker's is taken.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use super::tree::Tree;
use crate::erofs::{Attributes, Content, Extent, Inode, InodeId, ROOT, Writer, Xattrs};
use crate::error::{Error, InStore, Result};
use crate::tarball::{self, Entry, Kind, Reader};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// Layers from AUFS have directories of its own at the root, into which hard links may point.
const AUFS_PREFIX: &[u8] = b".wh..wh.";
/// `PATH_MAX` without the final NUL.
const MAX_PATH_LEN: usize = 4095;

/// An erofs file in the making.
pub(super) struct Flattener<'a> {
    pub tree: Tree,
    pub writer: Writer,
    /// The file that `writer` writes, for errors.
    pub path: &'a Path,
}

impl Flattener<'_> {
    /// Applies the layer `stream`, and reads it to its very end, where its digests are checked.
    pub(super) fn apply(&mut self, mut stream: impl Read) -> Result<()> {
        let mut reader = Reader::new(&mut stream);
        while let Some(entry) = reader.next_entry().map_err(Error::origin)? {
            let mut data = None;
            if let Kind::File { size, extents } = &entry.kind
                && !is_whiteout(&entry.path)
            {
                data = Some(self.copy(&mut reader, *size, extents)?);
            }
            apply_entry(&mut self.tree, &entry, data).map_err(|reason| {
                let path = &entry.path[..entry.path.len().min(MAX_PATH_LEN)];
                Error::origin(format_args!("{}: {reason}", String::from_utf8_lossy(path)))
            })?;
        }
        io::copy(&mut stream, &mut io::sink()).map_err(Error::origin)?;

        for name in self.tree.names_in(ROOT) {
            if name.starts_with(AUFS_PREFIX) {
                self.tree.remove(ROOT, &name);
            }
        }
        self.writer.discard(self.tree.end_layer()).in_store("write", self.path)
    }

    fn copy(
        &mut self,
        data: &mut impl Read,
        size: u64,
        runs: &[tarball::Extent],
    ) -> Result<Extent> {
        let extent = self.writer.allocate(size).map_err(Error::origin)?;
        for run in runs {
            let mut offset = extent.offset() + run.offset;
            let end = offset + run.len;
            while offset < end {
                let buffer =
                    self.writer.buffer_at(offset, end - offset).in_store("write", self.path)?;
                data.read_exact(buffer).map_err(Error::origin)?;
                offset += buffer.len() as u64;
            }
        }
        Ok(extent)
    }
}

fn is_whiteout(path: &[u8]) -> bool {
    tarball::clean(path).last().is_some_and(|name| name.starts_with(WHITEOUT_PREFIX))
}

/// `data` is where a regular file's content has been written.
fn apply_entry(tree: &mut Tree, entry: &Entry, data: Option<Extent>) -> Result<(), &'static str> {
    check_path(&entry.path)?;
    let path = tarball::clean(&entry.path);
    let Some((&name, parents)) = path.split_last() else {
        // Docker gives a container's root its own mode and owner, whatever the layers say.
        return if entry.kind == Kind::Directory {
            Ok(())
        } else {
            Err("the root is no directory")
        };
    };
    if let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX) {
        if let Some(parent) = tree.find(parents) {
            let is_opaque = name == OPAQUE_MARKER;
            let names = if is_opaque { tree.names_in(parent) } else { vec![hidden.into()] };
            tree.hide_lower(parent, names);
        }
        return Ok(());
    }

    let parent = tree.make_directories(parents)?;
    let mut attributes = attributes(entry)?;
    let content = match &entry.kind {
        Kind::Directory => return tree.put_directory(parent, name, attributes),
        Kind::HardLink(target) => return hard_link(tree, parent, name, target, attributes),
        // To overlayfs this is a whiteout, and so it is in Docker.
        Kind::CharDevice { major: 0, minor: 0 } => {
            tree.remove(parent, name);
            return Ok(());
        }
        Kind::File { .. } => Content::File(data.ok_or("it has no data")?),
        Kind::Symlink(target) if target.is_empty() => return Err("it is a link to nothing"),
        Kind::Symlink(target) => {
            check_path(target)?;
            attributes.permissions = 0o777;
            Content::Symlink(target[..].into())
        }
        Kind::CharDevice { major, minor } => Content::CharDevice(device(*major, *minor)?),
        Kind::BlockDevice { major, minor } => Content::BlockDevice(device(*major, *minor)?),
        Kind::Fifo => Content::Fifo,
    };
    tree.create(parent, name, Inode { attributes, content, names: 0 }).map(drop)
}

fn hard_link(
    tree: &mut Tree,
    parent: InodeId,
    name: &[u8],
    target: &[u8],
    attributes: Attributes,
) -> Result<(), &'static str> {
    const MISSING: &str = "it is a hard link to a file that does not exist";
    check_path(target)?;
    let target = tarball::clean(target);
    let (target_name, target_parents) = target.split_last().ok_or(MISSING)?;
    let target_parent = tree.find(target_parents).ok_or(MISSING)?;
    let id = tree.child(target_parent, target_name).ok_or(MISSING)?;
    match tree.inodes()[id].content {
        Content::Directory(_) => return Err("it is a hard link to a directory"),
        Content::Symlink(_) => {}
        // Docker applies a link's header to the file.
        _ => tree.set_attributes(id, attributes)?,
    }
    tree.link(parent, name, id)
}

fn check_path(path: &[u8]) -> Result<(), &'static str> {
    if path.len() > MAX_PATH_LEN || path.contains(&0) {
        return Err("its path or its link's target has a NUL, or more than 4095 bytes");
    }
    Ok(())
}

fn attributes(entry: &Entry) -> Result<Attributes, &'static str> {
    let mut xattrs = BTreeMap::new();
    for (name, value) in &entry.xattrs {
        // These would steer the guest's overlayfs.
        if !name.starts_with(b"trusted.overlay.") {
            xattrs.insert(&name[..], &value[..]);
        }
    }
    let id = |id| u32::try_from(id).map_err(|_| "its owner or group does not fit in 32 bits");
    Ok(Attributes {
        permissions: (entry.mode & 0o7777) as u16,
        uid: id(entry.uid)?,
        gid: id(entry.gid)?,
        mtime: entry.mtime,
        xattrs: Xattrs::new(xattrs)?,
    })
}

/// Packs a device's number as the kernel's `new_encode_dev` does.
fn device(major: u64, minor: u64) -> Result<u32, &'static str> {
    match (u32::try_from(major), u32::try_from(minor)) {
        (Ok(major @ ..0x1000), Ok(minor @ ..0x10_0000)) => {
            Ok(minor & 0xff | major << 8 | (minor & !0xff) << 12)
        }
        _ => Err("its device number is too large for Linux"),
    }
}
