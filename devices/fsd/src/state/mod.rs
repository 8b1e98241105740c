//! A session as it is stored in a snapshot.
//!
//! The records follow each other in this order. A list is a series of `Some`s that ends with `None`.
//!
//! 1. Whether `FUSE_SETXATTR_EXT` was agreed on
//! 2. A [`Session`]
//! 3. A list of [`Node`]s
//! 4. A list of [`HeldFile`]s. One that is a [`Source::Copy`] is followed by its contents: a list of
//!    offsets, each followed by a record of bytes
//! 5. A list of [`Wait`]s
//!
//! postcard names no fields, so any change to these types needs a new version in `stream`.

mod stream;

use std::ffi::CString;

use serde::{Deserialize, Serialize};

pub(crate) use self::stream::{Reader, Writer, damaged};

/// Seconds and nanoseconds.
pub(crate) type Time = (i64, u32);

/// The names that lead from the shared directory to a file.
pub(crate) type Path = Vec<CString>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Session {
    pub writeback: bool,
    pub announces_submounts: bool,
    pub stand_ins: Vec<String>,
    /// The inode number of the shared directory.
    pub root_inode: u64,
    pub next_node: u64,
    pub latest_handle: u64,
    /// The handles that an earlier restore has lost, and that the guest has yet to close.
    pub stale_handles: Vec<u64>,
    /// The nodes that are the roots of mounts which the guest does not see as such.
    pub hidden_mounts: Vec<u64>,
}

/// What tells a file from others on its file system. Mount IDs and device numbers would not last.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The type bits of the mode.
    pub kind: u32,
    pub inode: u64,
    /// Zero for a directory, and where the file system does not tell.
    pub birth: Time,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Node {
    pub id: u64,
    pub lookups: u64,
    pub identity: Identity,
    /// Stands for the file's device in the inode numbers that the guest sees.
    pub device_tag: u64,
    /// The node of each directory in which the file was found, and its name there.
    pub names: Vec<(u64, CString)>,
    pub mount: GuestMount,
    pub mtime: Mtime,
}

/// On which of the guest's file systems a file lies.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum GuestMount {
    /// The file system that the guest has mounted by the share's tag.
    Top,
    /// The file is a directory that the guest mounts as a file system of its own.
    SubmountRoot,
    Submount,
}

/// The fields of a `ShownMtime`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Mtime {
    pub on_host: Time,
    pub added_ns: u32,
    pub is_racy: bool,
}

/// A file that the guest has open or mapped, or that has no name left.
#[derive(Serialize, Deserialize)]
pub(crate) struct HeldFile {
    pub node: u64,
    pub source: Source,
    pub handles: Vec<Handle>,
    pub mappings: Vec<Mapping>,
}

/// Where a restore gets a [`HeldFile`] from.
#[derive(Serialize, Deserialize)]
pub(crate) enum Source {
    /// The file is in the shared directory.
    Named(NamedFile),
    /// The file is a deleted regular one, whose contents follow.
    Copy(DeletedFile),
    /// The file is a deleted one of another type. Only this `fuse_attr` is left of it.
    Attributes(Vec<u8>),
    /// The file is still written, but has no name in the shared directory that the server knows.
    Unreachable,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NamedFile {
    pub path: Path,
    pub identity: Identity,
    pub size: u64,
    pub mtime: Time,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DeletedFile {
    /// The directory that the file was in.
    pub dir: Path,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime: Time,
    pub mtime: Time,
    pub xattrs: Vec<(CString, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Handle {
    pub number: u64,
    /// `O_RDONLY`, `O_WRONLY` or `O_RDWR`.
    pub access: u32,
    pub guest_owns_size: bool,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub flock: i32,
    /// The `fcntl` locks of the owners that first took one through this handle.
    pub locks: Vec<RangeLock>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RangeLock {
    pub owner: u64,
    pub pid: u32,
    /// `F_RDLCK` or `F_WRLCK`.
    pub kind: u32,
    pub first: u64,
    pub last: u64,
}

/// A part of a file in the DAX window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mapping {
    pub window_offset: u64,
    pub file_offset: u64,
    pub len: u64,
    pub is_writable: bool,
}

/// A request that waits for a lock. The request itself is still in the guest's memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub queue: u16,
    /// The request's first descriptor.
    pub head: u16,
    pub is_interrupted: bool,
}
