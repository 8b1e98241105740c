//! What the guest sees of a file and the host's file does not have, kept in `user.turnstile.` xattrs.
//!
//! Linux allows such xattrs only on regular files and directories. They outlast the server, so
//! their formats must stay readable.

use std::ffi::CStr;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{self, FileType, Mode, XattrFlags};
use rustix::io::{Errno, Result};

use super::host::{self, path_of};
use super::owners::Owner;

/// The guest can neither see nor set an xattr whose name begins with this.
pub(super) const PREFIX: &[u8] = b"user.turnstile.";

/// A [`Record`].
const STAT: &CStr = c"user.turnstile.stat";
/// The value of `security.capability`.
pub(super) const CAPABILITY: &CStr = c"user.turnstile.capability";
/// The entries of an ACL that name a user or a group, in the format of the ACL itself.
pub(super) const ACCESS_ACL: &CStr = c"user.turnstile.acl_access";
pub(super) const DEFAULT_ACL: &CStr = c"user.turnstile.acl_default";
/// The owners of a directory's symbolic links, FIFOs and sockets.
pub(super) const LINK_OWNERS: &CStr = c"user.turnstile.links";

pub(super) const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

/// Stored as `UID:GID:MODE:RDEV`. The IDs are empty if there is no owner. The mode is octal, and has
/// only the set-ID bits and a device's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Record {
    pub owner: Option<Owner>,
    pub set_id: Mode,
    /// The device that an empty regular file stands for.
    pub device: Option<Device>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Device {
    pub kind: FileType,
    pub number: u32,
}

impl Device {
    /// Nothing for other types, nor for overlayfs's whiteout, which opens no device.
    pub fn new(kind: FileType, number: u32) -> Option<Self> {
        match kind {
            FileType::CharacterDevice if number == 0 => None,
            FileType::CharacterDevice | FileType::BlockDevice => Some(Self { kind, number }),
            _ => None,
        }
    }
}

impl Record {
    pub const EMPTY: Self = Self { owner: None, set_id: Mode::empty(), device: None };

    /// A record that is missing, unreadable or malformed changes nothing about its file.
    pub fn load(file: impl AsFd) -> Self {
        load(file, STAT).and_then(|text| Self::parse(&text)).unwrap_or(Self::EMPTY)
    }

    /// Like [`load`](Self::load), without a descriptor for the file.
    pub fn load_entry(dir: impl AsFd, name: &CStr) -> Self {
        let path = [format!("{}/", dir.as_fd().as_raw_fd()).as_bytes(), name.to_bytes()].concat();
        let mut text = [0; 64];
        let Ok(len) = fs::lgetxattr(path, STAT, &mut text[..]) else { return Self::EMPTY };
        Self::parse(&text[..len]).unwrap_or(Self::EMPTY)
    }

    pub fn store(self, file: impl AsFd) -> Result<()> {
        if self == Self::EMPTY {
            return remove(file, STAT);
        }
        store(file, STAT, self.to_string().as_bytes())
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let fields: Vec<_> = str::from_utf8(text).ok()?.split(':').collect();
        let [uid, gid, mode, number] = fields[..] else { return None };
        let owner = match uid {
            "" => None,
            _ => Some(Owner { uid: uid.parse().ok()?, gid: gid.parse().ok()? }),
        };
        let mode = u32::from_str_radix(mode, 8).ok()?;
        let device = Device::new(FileType::from_raw_mode(mode), number.parse().ok()?);
        Some(Self { owner, set_id: Mode::from_raw_mode(mode) & SET_ID, device })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.owner {
            Some(Owner { uid, gid }) => write!(formatter, "{uid}:{gid}:")?,
            None => write!(formatter, "::")?,
        }
        let set_id = self.set_id.bits();
        match self.device {
            Some(Device { kind, number }) => {
                write!(formatter, "{:o}:{number}", kind.as_raw_mode() | set_id)
            }
            None => write!(formatter, "{set_id:o}:0"),
        }
    }
}

pub(super) fn fits(kind: FileType) -> bool {
    matches!(kind, FileType::RegularFile | FileType::Directory)
}

pub(super) fn load(file: impl AsFd, name: &CStr) -> Option<Vec<u8>> {
    host::xattr(file, name).ok()
}

/// Fails with `EOPNOTSUPP` on a file system without user xattrs.
pub(super) fn store(file: impl AsFd, name: &CStr, value: &[u8]) -> Result<()> {
    as_owner(&file, || fs::setxattr(path_of(&file), name, value, XattrFlags::empty()))
}

/// Does nothing if there is no such xattr.
pub(super) fn remove(file: impl AsFd, name: &CStr) -> Result<()> {
    if load(&file, name).is_none() {
        return Ok(());
    }
    as_owner(&file, || fs::removexattr(path_of(&file), name))
}

/// A server without capabilities can change the xattrs of a read-only file only as its owner can:
/// by making it writable for a moment.
fn as_owner(file: impl AsFd, change: impl Fn() -> Result<()>) -> Result<()> {
    let result = change();
    if result != Err(Errno::ACCESS) {
        return result;
    }
    let mode = host::mode(&host::stat(&file)?);
    fs::chmod(path_of(&file), mode | Mode::WUSR)?;
    let result = change();
    fs::chmod(path_of(&file), mode)?;
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_keep_their_stored_format() {
        let owner = Some(Owner { uid: 1000, gid: 100 });
        let device = Device::new(FileType::BlockDevice, 0x801);
        for (text, record) in [
            ("1000:100:0:0", Record { owner, ..Record::EMPTY }),
            ("::4000:0", Record { set_id: Mode::SUID, ..Record::EMPTY }),
            ("1000:100:62000:2049", Record { owner, set_id: Mode::SGID, device }),
        ] {
            assert_eq!(record.to_string(), text);
            assert_eq!(Record::parse(text.as_bytes()), Some(record));
        }
        for text in ["", "1:2:3", "x:0:0:0", "1::0:0", "::9:0"] {
            assert_eq!(Record::parse(text.as_bytes()), None, "{text}");
        }
    }
}
