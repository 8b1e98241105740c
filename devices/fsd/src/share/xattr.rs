//! Extended attributes.

use std::ffi::CStr;
use std::io;

use rustix::fs::{self, Mode, Statx, XattrFlags};
use rustix::io::Errno;

use super::acl::{ACCESS_ALIAS, AclKind};
use super::host::{self, path_of};
use super::nodes::Inode;
use super::privileges::{CAPABILITY, View};
use super::{Share, records};

/// Where an xattr of the guest's is kept.
enum Storage {
    /// Under its own name.
    Host,
    Acl(AclKind),
    /// The capabilities are kept in a record of the file that has this status.
    CapabilityRecord(Box<Statx>),
    /// The xattr is a label by which the host grants access, so the guest may only read it.
    HostReadOnly,
    /// The name is that of a record.
    Reserved,
    /// The host would take `CAP_SYS_ADMIN` for it, which the server has given up.
    Unsupported,
}

impl Share {
    fn storage(&self, inode: &Inode, name: &CStr) -> io::Result<Storage> {
        if name == CAPABILITY && !inode.privileged {
            let stat = host::stat(inode)?;
            if self.records_privileges(inode, &stat) {
                return Ok(Storage::CapabilityRecord(stat.into()));
            }
        }
        Ok(if let Some(kind) = AclKind::of(name) {
            Storage::Acl(kind)
        } else if name.to_bytes().starts_with(records::PREFIX) {
            Storage::Reserved
        } else if name.to_bytes().starts_with(b"trusted.") {
            Storage::Unsupported
        } else if name.to_bytes().starts_with(b"security.") && !inode.privileged {
            Storage::HostReadOnly
        } else {
            Storage::Host
        })
    }

    pub(super) fn xattr(&self, node: u64, name: &CStr) -> io::Result<Vec<u8>> {
        if let Some(value) = self.serve_lock_xattr(name) {
            return Ok(value);
        }
        if self.is_stand_in(node) {
            return Err(Errno::NODATA.into());
        }
        let inode = self.inode(node)?;
        if name == ACCESS_ALIAS {
            return self.acl(&inode, AclKind::Access);
        }
        match self.storage(&inode, name)? {
            Storage::Host | Storage::HostReadOnly => Ok(host::xattr(inode, name)?),
            Storage::Acl(kind) => self.acl(&inode, kind),
            Storage::CapabilityRecord(stat) => {
                Ok(self.capability(&inode, &stat).ok_or(Errno::NODATA)?)
            }
            Storage::Reserved | Storage::Unsupported => Err(Errno::NODATA.into()),
        }
    }

    pub(super) fn xattr_names(&self, node: u64) -> io::Result<Vec<u8>> {
        if self.is_stand_in(node) {
            return Ok(Vec::new());
        }
        self.check_visible(node)?;
        let inode = self.inode(node)?;
        let list = host::xattr_names(&inode)?;
        let mut names: Vec<_> = list.split_inclusive(|&byte| byte == 0).collect();
        let capability = CAPABILITY.to_bytes_with_nul();
        if names.contains(&records::CAPABILITY.to_bytes_with_nul())
            && !names.contains(&capability)
            && self.xattr(node, CAPABILITY).is_ok()
        {
            names.push(capability);
        }
        names.retain(|name| !name.starts_with(records::PREFIX));
        Ok(names.concat())
    }

    /// `clear_set_gid` is for an ACL that a user outside the file's group sets.
    pub fn set_xattr(
        &self,
        node: u64,
        name: &CStr,
        value: &[u8],
        flags: XattrFlags,
        clear_set_gid: bool,
    ) -> io::Result<()> {
        self.check_visible(node)?;
        let inode = self.inode(node)?;
        match self.storage(&inode, name)? {
            Storage::Host => Ok(fs::setxattr(path_of(&inode), name, value, flags)?),
            Storage::Acl(kind) => {
                self.set_acl(&inode, kind, value)?;
                if kind == AclKind::Access && clear_set_gid {
                    self.clear_mode_bits(&inode, Mode::SGID)?;
                }
                Ok(())
            }
            Storage::CapabilityRecord(stat) => {
                let view = self.view(&inode, &stat);
                match view.capability {
                    Some(_) if flags.contains(XattrFlags::CREATE) => Err(Errno::EXIST.into()),
                    None if flags.contains(XattrFlags::REPLACE) => Err(Errno::NODATA.into()),
                    _ => self.store_view(
                        &inode,
                        &stat,
                        &View { capability: Some(value.into()), ..view },
                    ),
                }
            }
            Storage::Unsupported => Err(Errno::OPNOTSUPP.into()),
            Storage::HostReadOnly | Storage::Reserved => Err(Errno::PERM.into()),
        }
    }

    pub(super) fn remove_xattr(&self, node: u64, name: &CStr) -> io::Result<()> {
        self.check_visible(node)?;
        let inode = self.inode(node)?;
        match self.storage(&inode, name)? {
            Storage::Host => Ok(fs::removexattr(path_of(&inode), name)?),
            Storage::Acl(kind) => self.remove_acl(&inode, kind),
            Storage::CapabilityRecord(stat) => {
                let mut view = self.view(&inode, &stat);
                view.capability.take().ok_or(Errno::NODATA)?;
                self.store_view(&inode, &stat, &view)
            }
            Storage::Reserved | Storage::Unsupported => Err(Errno::NODATA.into()),
            Storage::HostReadOnly => Err(Errno::PERM.into()),
        }
    }
}

/// FUSE asks with no room for the length of `bytes`, and otherwise for the bytes themselves.
pub(super) fn reply<T>(
    bytes: Vec<u8>,
    room: u32,
    length: fn(u32) -> T,
    contents: fn(Vec<u8>) -> T,
) -> io::Result<T> {
    match u32::try_from(bytes.len()) {
        Ok(len) if room == 0 => Ok(length(len)),
        Ok(len) if len <= room => Ok(contents(bytes)),
        _ => Err(Errno::RANGE.into()),
    }
}
