//! Empty files that exist only for the guest, in a share that is its root.
//!
//! Some are mount points that the root lacks: directories, `/etc/hosts` and `/etc/resolv.conf`. They
//! can be looked up and described, but are not listed. Nothing can be made in them, but those on the
//! way to the kernel's modules become real directories when the guest tries. Others take the place of
//! directories that the server may not read, so that an overlay can have files there.

use std::ffi::CString;
use std::io;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, stat64};
use fuse_backend_rs::api::filesystem::{Context, Entry, ROOT_ID};
use rustix::io::Errno;
use turnstile_sys::read;

use super::Share;
use super::nodes::Name;

/// `/etc/hosts`. The number is far beyond those of real nodes, which count up from 1.
const HOSTS_NODE: u64 = 1 << 62;
const FIRST_LISTED_NODE: u64 = HOSTS_NODE + 1;

/// The handle of an open directory that appears empty. No real one is 0.
pub(super) const EMPTY_DIRECTORY: u64 = 0;

impl Share {
    /// The entry for a name whose lookup gave `error`, if it has a stand-in.
    pub(super) fn stand_in_for(&self, name: Name<'_>, error: io::Error) -> io::Result<Entry> {
        if self.appears_empty(&error) {
            return Err(Errno::NOENT.into());
        }
        if error.kind() != io::ErrorKind::NotFound && !self.is_stand_in(name.0) {
            return Err(error);
        }
        let inode = self.find_stand_in(name).ok_or(Errno::NOENT)?;
        let (attr, attr_timeout) = self.describe_stand_in(inode);
        // The host may make the real one at any time.
        let entry_timeout = Duration::ZERO;
        Ok(Entry { inode, attr, attr_timeout, entry_timeout, ..Entry::default() })
    }

    pub(super) fn is_stand_in(&self, node: u64) -> bool {
        node >= HOSTS_NODE && node < FIRST_LISTED_NODE + read(&self.stand_ins).len() as u64
    }

    fn find_stand_in(&self, (parent, name): Name<'_>) -> Option<u64> {
        let name = name.to_str().ok()?;
        let paths = read(&self.stand_ins);
        if name == "hosts"
            && paths.iter().any(|it| it == "etc")
            && self.is_at(parent, "etc", &paths)
        {
            return Some(HOSTS_NODE);
        }
        let is_wanted = |path: &String| {
            let (directory, last) = split(path);
            last == name && self.is_at(parent, directory, &paths)
        };
        Some(FIRST_LISTED_NODE + paths.iter().position(is_wanted)? as u64)
    }

    /// Whether `node`, be it real or one of the stand-ins at `paths`, is the directory at `path`.
    fn is_at(&self, node: u64, path: &str, paths: &[String]) -> bool {
        if path.is_empty() {
            return node == ROOT_ID;
        }
        if let Some(listed) = path_of(node, paths) {
            return listed == path;
        }
        let (directory, last) = split(path);
        let parent = self.nodes().parent(node);
        let (Ok(parent), Ok(last)) = (parent, CString::new(last)) else { return false };
        let has_name = self.nodes().has_name(node, (parent.id, &last));
        has_name && self.is_at(parent.id, directory, paths)
    }

    /// The path of `node`, if it stands in on the way to the kernel's modules. Only these can be opened:
    /// PID 1 puts a tmpfs on a `/tmp` or a `/run` that cannot.
    pub(super) fn way_to_modules(&self, node: u64) -> Option<String> {
        let paths = read(&self.stand_ins);
        path_of(node, &paths).filter(|path| path.split('/').any(|it| it == "lib")).map(String::from)
    }

    /// Makes a real directory of `node`, if it stands in on the way to the modules. The result is then
    /// `ESTALE`, on which Linux looks the path up again and repeats its call.
    pub(super) fn realise_stand_in(&self, caller: &Context, node: u64) -> io::Result<()> {
        let Some(path) = self.way_to_modules(node) else { return Ok(()) };
        let mut directory = ROOT_ID;
        for name in path.split('/') {
            let name = CString::new(name)?;
            let entry = match self.look_up((directory, &name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    self.make_directory(caller, (directory, &name), 0o755, 0)
                }
                found => found,
            };
            if directory != ROOT_ID {
                self.nodes().forget(directory, 1);
            }
            directory = entry?.inode;
        }
        self.nodes().forget(directory, 1);
        Err(Errno::STALE.into())
    }

    pub(super) fn describe_stand_in(&self, node: u64) -> (stat64, Duration) {
        let is_file =
            path_of(node, &read(&self.stand_ins)).is_none_or(|it| it == "etc/resolv.conf");
        let attributes = if is_file {
            // PID 1 tells it from a real one by its mode.
            Attr { ino: node, mode: libc::S_IFREG, nlink: 1, ..Attr::default() }
        } else {
            Attr { ino: node, mode: libc::S_IFDIR | 0o555, nlink: 2, ..Attr::default() }
        };
        (attributes.into(), Duration::from_hours(24))
    }

    /// Whether a directory that gave `error` is to be shown as empty.
    pub(super) fn appears_empty(&self, error: &io::Error) -> bool {
        self.options.under_overlay && Errno::from_io_error(error) == Some(Errno::ACCESS)
    }
}

fn path_of(node: u64, paths: &[String]) -> Option<&str> {
    Some(paths.get(usize::try_from(node.checked_sub(FIRST_LISTED_NODE)?).ok()?)?)
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}
