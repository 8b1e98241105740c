//! What the guest sees of a file and the host's file does not have, kept in `user.turnstile.` xattrs.
//!
//! Linux allows such xattrs only on regular files and directories. They outlast the server, so
//! their formats must stay readable.

use std::ffi::CStr;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;

use rustix::fs::{self, FileType, Mode, XattrFlags};
use rustix::io::{Errno, Result};
use turnstile_sys::lock;

use super::host::{self, Owner, path_of};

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

/// Whoever may write a file may write its records too.
pub(super) const WRITABLE_BY_OTHERS: Mode = Mode::WGRP.union(Mode::WOTH);

/// Stored as `UID:GID:MODE:RDEV`. The IDs are empty if there is no owner. The mode is octal, and has
/// only the withheld bits and a device's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Record {
    pub owner: Option<Owner>,
    /// The bits of the mode that the host's file lacks: of [`SET_ID`] and [`WRITABLE_BY_OTHERS`].
    pub withheld: Mode,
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
    pub const EMPTY: Self = Self { owner: None, withheld: Mode::empty(), device: None };

    /// The record of a file in a listing, or an empty one if that cannot be read.
    pub fn load_entry(dir: impl AsFd, name: &CStr) -> Self {
        let path = [format!("{}/", dir.as_fd().as_raw_fd()).as_bytes(), name.to_bytes()].concat();
        let mut text = [0; 64];
        let Ok(len) = fs::lgetxattr(path, STAT, &mut text[..]) else { return Self::EMPTY };
        Self::parse(&text[..len]).unwrap_or(Self::EMPTY)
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
        let withheld = Mode::from_raw_mode(mode) & (SET_ID | WRITABLE_BY_OTHERS);
        Some(Self { owner, withheld, device })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.owner {
            Some(Owner { uid, gid }) => write!(formatter, "{uid}:{gid}:")?,
            None => write!(formatter, "::")?,
        }
        let withheld = self.withheld.bits();
        match self.device {
            Some(Device { kind, number }) => {
                write!(formatter, "{:o}:{number}", kind.as_raw_mode() | withheld)
            }
            None => write!(formatter, "{withheld:o}:0"),
        }
    }
}

pub(super) fn fits(kind: FileType) -> bool {
    matches!(kind, FileType::RegularFile | FileType::Directory)
}

/// Reads and writes records.
pub(super) struct Records {
    read_only: bool,
    /// Held while a file has a temporary mode, and while any mode changes.
    modes: Mutex<()>,
}

impl Records {
    pub fn new(read_only: bool) -> Self {
        Self { read_only, modes: Mutex::new(()) }
    }

    /// A record that is missing or malformed changes nothing about its file.
    pub fn stat(&self, file: impl AsFd) -> Record {
        self.load(file, STAT).and_then(|text| Record::parse(&text)).unwrap_or(Record::EMPTY)
    }

    /// Reads the same as [`Self::stat`] through a descriptor that is open, which spares a walk of `/proc`.
    pub fn stat_of_open(&self, file: impl AsFd) -> Record {
        let mut text = [0; 64];
        match fs::fgetxattr(&file, STAT, &mut text[..]) {
            Ok(len) => Record::parse(&text[..len]).unwrap_or(Record::EMPTY),
            Err(Errno::NODATA | Errno::OPNOTSUPP) => Record::EMPTY,
            _ => self.stat(file),
        }
    }

    pub fn set_stat(&self, file: impl AsFd, record: Record) -> Result<()> {
        if record == Record::EMPTY {
            return self.remove(file, STAT);
        }
        self.store(file, STAT, record.to_string().as_bytes())
    }

    pub fn load(&self, file: impl AsFd, name: &CStr) -> Option<Vec<u8>> {
        match host::xattr(&file, name) {
            Err(Errno::ACCESS) => {}
            result => return result.ok(),
        }
        // Listing takes no permission, so a file without the record keeps its mode and ctime.
        let names = host::xattr_names(&file).ok()?;
        names.split(|&byte| byte == 0).find(|listed| *listed == name.to_bytes())?;
        self.as_owner(&file, || host::xattr(&file, name)).ok()
    }

    /// Fails with `EOPNOTSUPP` on a file system without user xattrs.
    pub fn store(&self, file: impl AsFd, name: &CStr, value: &[u8]) -> Result<()> {
        self.as_owner(&file, || fs::setxattr(path_of(&file), name, value, XattrFlags::empty()))
    }

    /// Does nothing if there is no such xattr.
    pub fn remove(&self, file: impl AsFd, name: &CStr) -> Result<()> {
        if self.load(&file, name).is_none() {
            return Ok(());
        }
        self.as_owner(&file, || fs::removexattr(path_of(&file), name))
    }

    pub fn chmod(&self, file: impl AsFd, mode: Mode) -> Result<()> {
        let _modes = lock(&self.modes);
        fs::chmod(path_of(&file), mode)
    }

    /// A server without capabilities can use a file whose mode forbids that only as its owner can:
    /// by granting itself the permission for a moment.
    pub fn as_owner<T>(&self, file: impl AsFd, call: impl Fn() -> Result<T>) -> Result<T> {
        match call() {
            Err(Errno::ACCESS) if !self.read_only => {}
            result => return result,
        }
        let _modes = lock(&self.modes);
        let mode = host::mode(&host::stat(&file)?);
        fs::chmod(path_of(&file), mode | Mode::RUSR | Mode::WUSR).map_err(|_| Errno::ACCESS)?;
        let result = call();
        fs::chmod(path_of(&file), mode)?;
        result
    }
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
            ("::4000:0", Record { withheld: Mode::SUID, ..Record::EMPTY }),
            ("1000:100:62000:2049", Record { owner, withheld: Mode::SGID, device }),
        ] {
            assert_eq!(record.to_string(), text);
            assert_eq!(Record::parse(text.as_bytes()), Some(record));
        }
        for text in ["", "1:2:3", "x:0:0:0", "1::0:0", "::9:0"] {
            assert_eq!(Record::parse(text.as_bytes()), None, "{text}");
        }
    }
}
