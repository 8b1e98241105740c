//! The paths by which a saved session names files. A path is followed as a guest would follow it:
//! one checked name at a time, and through no link.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use fuse_backend_rs::api::filesystem::ROOT_ID;
use rustix::fs::{self, CWD, Statx};
use rustix::io::Errno;

use super::Share;
use super::host::{self, FileId, HostFile};
use super::nodes::Inode;
use crate::state::{Path, damaged};

impl Share {
    /// Returns `None` if the path leads to no file.
    pub(super) fn follow(&self, path: &Path) -> io::Result<Option<HostFile>> {
        let mut file = HostFile::behind(self.inode(ROOT_ID)?)?;
        for name in path {
            if !host::is_entry_name(name) {
                return Err(damaged("a path has a name that no file can have"));
            }
            file = match HostFile::find(&file.fd, name) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE | Errno::ACCESS) => {
                    return Ok(None);
                }
                file => file?,
            };
        }
        Ok(Some(file))
    }

    /// A path that leads to the file now, even if the host has moved that within the share.
    pub(super) fn find_path(&self, inode: &Inode, stat: &Statx) -> io::Result<Option<Path>> {
        let mut paths = self.nodes().paths(inode.id);
        // NFS gives a deleted file a name, which goes with its last descriptor.
        if !self.nodes().is_nameless(inode.id) {
            paths.extend(self.path_of_descriptor(inode));
        }
        for path in paths {
            if let Some(file) = self.follow(&path)?
                && FileId::of(&file.stat) == FileId::of(stat)
            {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// Where the host's kernel says that a file is. For a deleted file, only the directory is right.
    pub(super) fn path_of_descriptor(&self, fd: impl AsFd) -> Option<Path> {
        let root = link_target(self.inode(ROOT_ID).ok()?)?;
        let mut path = Path::new();
        for name in link_target(fd)?.strip_prefix(root).ok()? {
            path.push(CString::new(name.as_bytes()).ok().filter(|name| host::is_entry_name(name))?);
        }
        Some(path)
    }
}

/// A path for a message, cut short in front if it is long.
pub(super) fn display(path: &Path) -> String {
    const MAX_BYTES: usize = 256;
    let names: Vec<&[u8]> = path.iter().map(|name| name.to_bytes()).collect();
    let bytes = if names.is_empty() { b".".to_vec() } else { names.join(&b'/') };
    format!("`{}`", String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(MAX_BYTES)..]))
}

fn link_target(fd: impl AsFd) -> Option<PathBuf> {
    let target = fs::readlinkat(CWD, host::path_of(&fd), Vec::new()).ok()?;
    Some(OsStr::from_bytes(target.as_bytes()).into())
}
