//! The tree of a file system, as it is held in memory until it is written.

use std::collections::BTreeMap;

use super::writer::Extent;
use super::xattr::Xattrs;

/// An index into the list of inodes.
pub(crate) type InodeId = usize;

pub(crate) const ROOT: InodeId = 0;

pub(crate) struct Inode {
    pub attributes: Attributes,
    pub content: Content,
    /// The number of directory entries that name the inode, without `.` and `..`.
    pub names: u32,
}

#[derive(Default)]
pub(crate) struct Attributes {
    /// The mode without the file's type.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds since the epoch.
    pub mtime: (i64, u32),
    pub xattrs: Xattrs,
}

pub(crate) enum Content {
    File(Extent),
    Directory(Directory),
    Symlink(Box<[u8]>),
    /// The device's number, as the kernel's `new_encode_dev` gives it.
    CharDevice(u32),
    BlockDevice(u32),
    Fifo,
}

pub(crate) struct Directory {
    pub parent: InodeId,
    pub entries: BTreeMap<Box<[u8]>, InodeId>,
}

impl Content {
    /// The type's bits in a mode, and its number in a directory entry.
    pub(super) fn file_type(&self) -> (u16, u8) {
        match self {
            Self::File(_) => (0o100_000, 1),
            Self::Directory(_) => (0o040_000, 2),
            Self::CharDevice(_) => (0o020_000, 3),
            Self::BlockDevice(_) => (0o060_000, 4),
            Self::Fifo => (0o010_000, 5),
            Self::Symlink(_) => (0o120_000, 7),
        }
    }
}

impl Inode {
    pub(crate) fn as_directory(&self) -> Option<&Directory> {
        match &self.content {
            Content::Directory(directory) => Some(directory),
            _ => None,
        }
    }
}
