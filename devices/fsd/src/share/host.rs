//! The host's files as they are, reached by descriptors that open nothing.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};

use fuse_backend_rs::api::filesystem::Context;
use rustix::buffer::spare_capacity;
use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, Statx, StatxAttributes, StatxFlags, Uid,
};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

/// Linux's limit for an xattr's value, and for a list of names.
const MAX_XATTR_LEN: usize = 64 << 10;

const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Identifies one of the host's files, by whatever name or mount it was reached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileId {
    device: (u32, u32),
    inode: u64,
}

impl FileId {
    pub fn of(stat: &Statx) -> Self {
        Self { device: (stat.stx_dev_major, stat.stx_dev_minor), inode: stat.stx_ino }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
    pub const NOBODY: Self = Self { uid: 65534, gid: 65534 };

    pub fn of(stat: &Statx) -> Self {
        Self { uid: stat.stx_uid, gid: stat.stx_gid }
    }

    /// Makes this the owner of the host's file.
    pub fn assign_to(self, file: impl AsFd) -> Result<()> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        fs::chownat(file, c"", Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)), flags)
    }

    pub fn of_this_process() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }
}

impl From<&Context> for Owner {
    fn from(caller: &Context) -> Self {
        Self { uid: caller.uid, gid: caller.gid }
    }
}

/// A file that has just been found or made.
pub(super) struct HostFile {
    /// An `O_PATH` descriptor.
    pub fd: OwnedFd,
    pub stat: Statx,
    /// Whether the file's other names may lead to other files, although they show its inode number.
    pub may_split: bool,
}

impl HostFile {
    /// Follows no link.
    pub fn find(dir: impl AsFd, name: &CStr) -> Result<Self> {
        let flags = PATH_ONLY | OFlags::NOFOLLOW;
        let file = Self::new(fs::openat(&dir, name, flags, Mode::empty())?)?;
        // NFS and virtio-fs mount their own submounts only for those who ask for a directory.
        if file.stat.stx_attributes.contains(StatxAttributes::AUTOMOUNT)
            && let Ok(mounted) = fs::openat(&dir, name, flags | OFlags::DIRECTORY, Mode::empty())
        {
            return Self::new(mounted);
        }
        Ok(file)
    }

    /// The file that `fd` is open on, whatever its names.
    pub fn behind(fd: impl AsFd) -> Result<Self> {
        Self::new(fs::open(path_of(&fd), PATH_ONLY, Mode::empty())?)
    }

    fn new(fd: OwnedFd) -> Result<Self> {
        let stat = stat(&fd)?;
        Ok(Self { may_split: may_split(&fd, &stat), fd, stat })
    }
}

/// overlayfs copies up only the name that is written to, and so breaks a lower layer's hard links.
/// A FUSE file system may be an overlay, or serve one.
pub(super) fn may_split(fd: impl AsFd, stat: &Statx) -> bool {
    if stat.stx_nlink < 2 || kind(stat) == FileType::Directory {
        return false;
    }
    let layered = [libc::OVERLAYFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC];
    fs::fstatfs(fd).is_ok_and(|file_system| layered.contains(&file_system.f_type))
}

/// Whether `name` stays within its directory.
pub(super) fn is_entry_name(name: &CStr) -> bool {
    !matches!(name.to_bytes(), b"" | b"." | b"..") && !name.to_bytes().contains(&b'/')
}

pub(super) fn stat(fd: impl AsFd) -> Result<Statx> {
    stat_entry(fd, c"")
}

/// Follows no link, and mounts nothing.
pub(super) fn stat_entry(dir: impl AsFd, name: &CStr) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    fs::statx(dir, name, flags, wanted)
}

pub(super) fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

pub(super) fn mode(stat: &Statx) -> Mode {
    Mode::from_raw_mode(stat.stx_mode.into())
}

/// A path to the file, for calls that take no `O_PATH` descriptor. The working directory is
/// `/proc/self/fd`, and the kernel's jump from there ends at the file itself, even if that is a
/// symbolic link.
pub(super) fn path_of(fd: impl AsFd) -> DecInt {
    DecInt::from_fd(fd)
}

/// A `chown` that names no owner, on which the kernel clears set-ID bits and capabilities.
pub(super) fn touch_owner(fd: impl AsFd) -> Result<()> {
    fs::chownat(fd, c"", None, None, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)
}

pub(super) fn xattr(fd: impl AsFd, name: &CStr) -> Result<Vec<u8>> {
    fetch(|value| fs::getxattr(path_of(&fd), name, spare_capacity(value)))
}

/// The names of a file's xattrs, each with a NUL.
pub(super) fn xattr_names(fd: impl AsFd) -> Result<Vec<u8>> {
    fetch(|list| fs::listxattr(path_of(&fd), spare_capacity(list)))
}

/// The kernel clears as much as it is offered, and nearly every answer is short.
fn fetch(call: impl Fn(&mut Vec<u8>) -> Result<usize>) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(256);
    match call(&mut bytes) {
        Err(Errno::RANGE) => {
            bytes.reserve_exact(MAX_XATTR_LEN);
            call(&mut bytes)?
        }
        result => result?,
    };
    Ok(bytes)
}
