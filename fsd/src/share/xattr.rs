//! Extended attributes.

use std::ffi::CStr;
use std::io;

use rustix::fs::{self, Mode, XattrFlags};
use rustix::io::Errno;

use super::acl::AclKind;
use super::host::{self, path_of};
use super::nodes::Inode;
use super::privileges::CAPABILITY;
use super::{Share, records};

/// Where an xattr of the guest's is kept.
enum Storage {
    /// Under its own name.
    Host,
    Acl(AclKind),
    CapabilityRecord,
    /// It is a label by which the host grants access, so the guest may only read it.
    HostReadOnly,
    /// The name is that of a record.
    Reserved,
}

impl Storage {
    fn of(inode: &Inode, name: &CStr) -> Self {
        if let Some(kind) = AclKind::of(name) {
            Self::Acl(kind)
        } else if name.to_bytes().starts_with(records::PREFIX) {
            Self::Reserved
        } else if name == CAPABILITY && !inode.privileged && records::fits(inode.kind) {
            Self::CapabilityRecord
        } else if name.to_bytes().starts_with(b"security.") && !inode.privileged {
            Self::HostReadOnly
        } else {
            Self::Host
        }
    }
}

impl Share {
    pub(super) fn xattr(&self, node: u64, name: &CStr) -> io::Result<Vec<u8>> {
        if self.is_stand_in(node) {
            return Err(Errno::NODATA.into());
        }
        let inode = self.inode(node)?;
        match Storage::of(&inode, name) {
            Storage::Host | Storage::HostReadOnly => Ok(host::xattr(inode, name)?),
            Storage::Acl(kind) => self.acl(&inode, kind),
            Storage::CapabilityRecord => match records::load(&inode, records::CAPABILITY) {
                Some(value) => Ok(value),
                None => Ok(host::xattr(inode, name)?),
            },
            Storage::Reserved => Err(Errno::NODATA.into()),
        }
    }

    pub(super) fn xattr_names(&self, node: u64) -> io::Result<Vec<u8>> {
        let inode = self.inode(node)?;
        let list = host::xattr_names(&inode)?;
        let mut names: Vec<_> = list.split_inclusive(|&byte| byte == 0).collect();
        let capability = CAPABILITY.to_bytes_with_nul();
        if !inode.privileged
            && names.contains(&records::CAPABILITY.to_bytes_with_nul())
            && !names.contains(&capability)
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
        let inode = self.inode(node)?;
        match Storage::of(&inode, name) {
            Storage::Host => Ok(fs::setxattr(path_of(&inode), name, value, flags)?),
            Storage::Acl(kind) => {
                self.set_acl(&inode, kind, value)?;
                if kind == AclKind::Access && clear_set_gid {
                    self.clear_mode_bits(&inode, Mode::SGID)?;
                }
                Ok(())
            }
            Storage::CapabilityRecord => match self.has_capability_record(&inode)? {
                true if flags.contains(XattrFlags::CREATE) => Err(Errno::EXIST.into()),
                false if flags.contains(XattrFlags::REPLACE) => Err(Errno::NODATA.into()),
                _ => Ok(records::store(inode, records::CAPABILITY, value)?),
            },
            Storage::HostReadOnly | Storage::Reserved => Err(Errno::PERM.into()),
        }
    }

    pub(super) fn remove_xattr(&self, node: u64, name: &CStr) -> io::Result<()> {
        let inode = self.inode(node)?;
        match Storage::of(&inode, name) {
            Storage::Host => Ok(fs::removexattr(path_of(&inode), name)?),
            Storage::Acl(kind) => self.remove_acl(&inode, kind),
            Storage::CapabilityRecord if self.has_capability_record(&inode)? => {
                Ok(records::remove(inode, records::CAPABILITY)?)
            }
            Storage::CapabilityRecord | Storage::Reserved => Err(Errno::NODATA.into()),
            Storage::HostReadOnly => Err(Errno::PERM.into()),
        }
    }

    /// Capabilities that the host's file has become its record first.
    fn has_capability_record(&self, inode: &Inode) -> io::Result<bool> {
        if host::xattr(inode, CAPABILITY).is_ok() {
            self.strip_host_privileges(inode, &host::stat(inode)?)?;
        }
        Ok(records::load(inode, records::CAPABILITY).is_some())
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
