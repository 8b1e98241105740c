//! A share of one file. Its directory is the share's root, but the guest can only look that name up.

use std::ffi::CStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::FileType;
use rustix::io::Errno;

use super::Share;

impl Share {
    /// Whether the guest may know of an entry with this name.
    pub(super) fn shows_name(&self, name: &CStr) -> bool {
        self.options.only_file.as_ref().is_none_or(|only| only.as_bytes() == name.to_bytes())
    }

    /// Refuses to open or to change a directory of such a share.
    pub(super) fn check_visible(&self, node: u64) -> io::Result<()> {
        if self.options.only_file.is_some() && self.inode(node)?.kind == FileType::Directory {
            return Err(Errno::ACCESS.into());
        }
        Ok(())
    }
}
