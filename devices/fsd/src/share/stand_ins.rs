//! Empty files that exist only for the guest, in a share that is its root.
//!
//! Some are mount points that the root lacks: directories at the top, and `/etc/hosts`. They can be
//! looked up and described, but are not listed, and nothing can be made in them. Others take the
//! place of directories that the server may not read, so that an overlay can have files there.

use std::io;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, stat64};
use fuse_backend_rs::api::filesystem::{Entry, ROOT_ID};
use rustix::io::Errno;
use turnstile_sys::read;

use super::Share;
use super::nodes::Name;

/// `/etc/hosts`. The number is far beyond those of real nodes, which count up from 1.
const HOSTS_NODE: u64 = 1 << 62;
const FIRST_DIRECTORY_NODE: u64 = HOSTS_NODE + 1;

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
        let (attr, attr_timeout) = describe(inode);
        // The host may make the real one at any time.
        let entry_timeout = Duration::ZERO;
        Ok(Entry { inode, attr, attr_timeout, entry_timeout, ..Entry::default() })
    }

    pub(super) fn is_stand_in(&self, node: u64) -> bool {
        node >= HOSTS_NODE && node < FIRST_DIRECTORY_NODE + read(&self.stand_ins).len() as u64
    }

    fn find_stand_in(&self, (parent, name): Name<'_>) -> Option<u64> {
        if parent == ROOT_ID {
            let names = read(&self.stand_ins);
            let mut nodes = (FIRST_DIRECTORY_NODE..).zip(names.iter());
            return Some(nodes.find(|(_, it)| it.as_bytes() == name.to_bytes())?.0);
        }
        if name != c"hosts" {
            return None;
        }
        let etc = (ROOT_ID, c"etc");
        let made_up_etc = self.find_stand_in(etc)?;
        if parent == made_up_etc || self.nodes().has_name(parent, etc) {
            Some(HOSTS_NODE)
        } else {
            None
        }
    }

    /// Whether a directory that gave `error` is to be shown as empty.
    pub(super) fn appears_empty(&self, error: &io::Error) -> bool {
        self.options.under_overlay && Errno::from_io_error(error) == Some(Errno::ACCESS)
    }
}

pub(super) fn describe(node: u64) -> (stat64, Duration) {
    let attributes = match node {
        // PID 1 tells it from a real one by its mode.
        HOSTS_NODE => Attr { ino: node, mode: libc::S_IFREG, nlink: 1, ..Attr::default() },
        _ => Attr { ino: node, mode: libc::S_IFDIR | 0o555, nlink: 2, ..Attr::default() },
    };
    (attributes.into(), Duration::from_hours(24))
}
