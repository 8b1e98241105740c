//! POSIX ACLs. The guest enforces them, and the host's kernel keeps them in step with the modes.
//!
//! An ordinary user's server can name no other user or group to the host. So there the entries that
//! name one are kept in a record, and the host's ACL has the rest.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, FileType, Mode, XattrFlags};
use rustix::io::Errno;

use super::Share;
use super::host::{self, Owner, path_of};
use super::nodes::Inode;
use super::owners::OwnerMap;
use super::records::{self, SET_ID};

/// From `linux/posix_acl_xattr.h` and `linux/posix_acl.h`.
const VERSION: [u8; 4] = 2u32.to_le_bytes();
pub(super) const USER: u16 = 0x02;
pub(super) const OWNING_GROUP: u16 = 0x04;
pub(super) const GROUP: u16 = 0x08;
pub(super) const MASK: u16 = 0x10;
pub(super) const OTHER: u16 = 0x20;

/// Another name for reading an access ACL. Linux keeps the real one from a server whose own
/// directory is a submount of a share, as it may be on the emulated host.
pub(super) const ACCESS_ALIAS: &CStr = c"system.turnstile.posix_acl_access";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AclKind {
    Access,
    Default,
}

impl AclKind {
    pub fn of(name: &CStr) -> Option<Self> {
        [Self::Access, Self::Default].into_iter().find(|kind| kind.name() == name)
    }

    pub const fn name(self) -> &'static CStr {
        match self {
            Self::Access => c"system.posix_acl_access",
            Self::Default => c"system.posix_acl_default",
        }
    }

    fn record_name(self) -> &'static CStr {
        match self {
            Self::Access => records::ACCESS_ACL,
            Self::Default => records::DEFAULT_ACL,
        }
    }
}

/// Permissions by tag and ID, which is also the order that Linux demands of the entries.
pub(super) type Entries = BTreeMap<(u16, u32), u16>;

impl Share {
    pub(super) fn acl(&self, inode: &Inode, kind: AclKind) -> io::Result<Vec<u8>> {
        let mut on_host = host::xattr(inode, kind.name());
        if on_host == Err(Errno::OPNOTSUPP) && kind == AclKind::Access {
            on_host = host::xattr(inode, ACCESS_ALIAS);
        }
        let on_host = match on_host {
            // The guest would fail its permission check with any other error.
            Err(Errno::OPNOTSUPP) => return Err(Errno::NODATA.into()),
            result => result?,
        };
        match &self.owner_map {
            None => Ok(on_host),
            Some(map) => Ok(encode(&self.shown_entries(map, inode, kind, &decode(&on_host)?))),
        }
    }

    pub(super) fn set_acl(&self, inode: &Inode, kind: AclKind, value: &[u8]) -> io::Result<()> {
        self.guard_host_privileges(inode)?;
        let stat = host::stat(inode)?;
        if !self.records_privileges(inode, &stat) {
            return self.store_acl(inode, kind, value);
        }
        // The ACL sets the mode, which may open the file's records to others, or close them.
        let mut view = self.view(inode, &stat);
        self.store_acl(inode, kind, value)?;
        let stat = host::stat(inode)?;
        view.mode = (view.mode & SET_ID) | host::mode(&stat);
        self.store_view(inode, &stat, &view)
    }

    fn store_acl(&self, inode: &Inode, kind: AclKind, value: &[u8]) -> io::Result<()> {
        let store = |value| fs::setxattr(path_of(inode), kind.name(), value, XattrFlags::empty());
        let Some(map) = &self.owner_map else { return Ok(store(value)?) };

        let entries = decode(value)?;
        if let Ok(on_host) = host::xattr(inode, kind.name()) {
            let on_host = decode(&on_host)?;
            if entries == self.shown_entries(map, inode, kind, &on_host) {
                return Ok(());
            }
            // Entries for the host's other users cannot be written back, and must not be lost.
            let is_nobody = |&(tag, id): &(u16, u32)| is_named(tag) && id == Owner::NOBODY.uid;
            let names_others = on_host.keys().any(|&entry| is_nobody(&shown_entry(map, entry)));
            if names_others && entries.keys().any(is_nobody) {
                return Err(Errno::PERM.into());
            }
        }
        let (named, unnamed): (Entries, Entries) =
            entries.into_iter().partition(|&((tag, _), _)| is_named(tag));
        store(&encode(&unnamed))?;
        if named.is_empty() {
            Ok(self.records.remove(inode, kind.record_name())?)
        } else {
            Ok(self.records.store(inode, kind.record_name(), &encode(&named))?)
        }
    }

    pub(super) fn remove_acl(&self, inode: &Inode, kind: AclKind) -> io::Result<()> {
        // An entry that denies may be all that keeps a user from a device or a set-ID program.
        if host::xattr(inode, kind.name()).is_ok() {
            self.guard_host_privileges(inode)?;
        }
        fs::removexattr(path_of(inode), kind.name())?;
        Ok(self.records.remove(inode, kind.record_name())?)
    }

    /// The mode with which to make a file in `dir`. A default ACL there takes the umask's place.
    pub(super) fn apply_umask(&self, dir: &Inode, mode: u32, umask: u32) -> Mode {
        let has_default_acl = || host::xattr(dir, AclKind::Default.name()).is_ok();
        if mode & umask == 0 || has_default_acl() {
            Mode::from_raw_mode(mode)
        } else {
            Mode::from_raw_mode(mode & !umask)
        }
    }

    /// Hands the recorded entries of a default ACL down. The host's kernel has done the others.
    pub(super) fn inherit_acl(
        &self,
        dir: &Inode,
        file: impl AsFd,
        kind: FileType,
    ) -> io::Result<()> {
        if self.owner_map.is_none() || !records::fits(kind) {
            return Ok(());
        }
        let Some(named) = self.records.load(dir, records::DEFAULT_ACL) else { return Ok(()) };
        self.records.store(&file, records::ACCESS_ACL, &named)?;
        if kind == FileType::Directory {
            self.records.store(&file, records::DEFAULT_ACL, &named)?;
        }
        Ok(())
    }

    fn shown_entries(
        &self,
        map: &OwnerMap,
        inode: &Inode,
        kind: AclKind,
        on_host: &Entries,
    ) -> Entries {
        let mut entries: Entries =
            on_host.iter().map(|(&entry, &granted)| (shown_entry(map, entry), granted)).collect();
        // If there is no mask, the host has replaced the ACL that the record belonged to.
        if entries.keys().any(|&(tag, _)| tag == MASK)
            && let Some(record) = self.records.load(inode, kind.record_name())
            && let Ok(recorded) = decode(&record)
        {
            entries.extend(recorded.into_iter().filter(|&((tag, _), _)| is_named(tag)));
        }
        entries
    }
}

pub(super) fn has_any(dir: impl AsFd) -> bool {
    [AclKind::Access, AclKind::Default].iter().any(|kind| host::xattr(&dir, kind.name()).is_ok())
}

fn shown_entry(map: &OwnerMap, (tag, id): (u16, u32)) -> (u16, u32) {
    match tag {
        USER if id == map.user.uid => (tag, map.unrecorded.uid),
        GROUP if id == map.user.gid => (tag, map.unrecorded.gid),
        USER => (tag, Owner::NOBODY.uid),
        GROUP => (tag, Owner::NOBODY.gid),
        _ => (tag, id),
    }
}

fn is_named(tag: u16) -> bool {
    matches!(tag, USER | GROUP)
}

pub(super) fn decode(value: &[u8]) -> Result<Entries, Errno> {
    let (entries, []) = value.strip_prefix(&VERSION).ok_or(Errno::INVAL)?.as_chunks::<8>() else {
        return Err(Errno::INVAL);
    };
    let decode_entry = |&[t0, t1, p0, p1, id @ ..]: &[u8; 8]| {
        ((u16::from_le_bytes([t0, t1]), u32::from_le_bytes(id)), u16::from_le_bytes([p0, p1]))
    };
    Ok(entries.iter().map(decode_entry).collect())
}

fn encode(entries: &Entries) -> Vec<u8> {
    let mut value = VERSION.to_vec();
    for ((tag, id), granted) in entries {
        value.extend(tag.to_le_bytes());
        value.extend(granted.to_le_bytes());
        value.extend(id.to_le_bytes());
    }
    value
}
