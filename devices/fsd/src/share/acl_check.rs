//! Enforces what an ACL denies, where the guest does not.
//!
//! Linux gives a submount no `SB_POSIXACL` (`fuse_fill_super_submount`), so there it checks only the
//! modes. A request names just one of its caller's groups. Where another group could decide,
//! the request is refused.

use std::io;

use fuse_backend_rs::api::filesystem::Context;
use rustix::io::Errno;

use super::Share;
use super::acl::{self, AclKind, Entries, GROUP, MASK, OTHER, OWNING_GROUP, USER};
use super::host::Owner;
use super::nodes::GuestMount;

pub(super) const READ: u16 = 4;
pub(super) const WRITE: u16 = 2;
pub(super) const EXECUTE: u16 = 1;
/// What it takes to add a name to a directory, or to remove one.
pub(super) const CHANGE_NAMES: u16 = WRITE | EXECUTE;

/// The permissions that it takes to open a file with `flags`.
pub(super) fn for_open(flags: u32) -> u16 {
    /// Linux's `__FMODE_EXEC`, with which `execve` opens a program.
    const EXEC: i32 = 0x20;
    let flags = flags.cast_signed();
    match flags & libc::O_ACCMODE {
        _ if flags & EXEC != 0 => EXECUTE,
        libc::O_RDONLY if flags & libc::O_TRUNC == 0 => READ,
        libc::O_WRONLY => WRITE,
        _ => READ | WRITE,
    }
}

impl Share {
    /// Checks a request against the ACL of `node`. The guest has checked it against the mode.
    pub(super) fn check_acl(&self, caller: &Context, node: u64, wanted: u16) -> io::Result<()> {
        if caller.uid == 0 || self.is_stand_in(node) {
            return Ok(());
        }
        let inode = self.inode(node)?;
        if inode.mount == GuestMount::Top {
            return Ok(());
        }
        let entries = match self.acl(&inode, AclKind::Access) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NODATA) => return Ok(()),
            value => acl::decode(&value?)?,
        };
        let owner = self.shown_owner(&inode)?;
        if allows(&entries, owner, Owner::from(caller), wanted) {
            Ok(())
        } else {
            Err(Errno::ACCESS.into())
        }
    }
}

fn allows(entries: &Entries, owner: Owner, caller: Owner, wanted: u16) -> bool {
    let unnamed = |tag| entries.iter().find(|(key, _)| key.0 == tag).map(|(_, granted)| *granted);
    let mask = unnamed(MASK).unwrap_or(0);
    // Linux ignores an ACL whose mask is empty.
    if caller.uid == owner.uid || mask == 0 {
        return true;
    }
    let grants = |granted: u16| granted & mask & wanted == wanted;
    if let Some(&granted) = entries.get(&(USER, caller.uid)) {
        return grants(granted);
    }
    if entries.get(&(GROUP, caller.gid)).is_some_and(|&granted| grants(granted)) {
        return true;
    }
    let owning_group_may = unnamed(OWNING_GROUP).is_some_and(grants);
    let others_may = unnamed(OTHER).is_some_and(|granted| granted & wanted == wanted);
    // If others may not, the guest has let the caller pass as a member of the owning group.
    if !others_may || (caller.gid == owner.gid && owning_group_may) {
        return owning_group_may;
    }
    owning_group_may && entries.iter().all(|(key, &granted)| key.0 != GROUP || grants(granted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_denial_is_overlooked() {
        let may_read = |group, other, named: (u16, u32, u16), uid, gid| {
            let entries = Entries::from([
                ((named.0, named.1), named.2),
                ((OWNING_GROUP, u32::MAX), group),
                ((MASK, u32::MAX), READ),
                ((OTHER, u32::MAX), other),
            ]);
            allows(&entries, Owner { uid: 1, gid: 1 }, Owner { uid, gid }, READ)
        };
        assert!(!may_read(READ, READ, (USER, 7, 0), 7, 7));
        assert!(may_read(READ, READ, (USER, 7, 0), 8, 8));
        assert!(may_read(READ, READ, (USER, 1, 0), 1, 1));
        // The mode shows the mask in the group's place.
        assert!(!may_read(0, 0, (USER, 7, READ), 8, 1));
        assert!(may_read(READ, 0, (USER, 7, READ), 8, 8));
        // The caller may also be in group 7.
        assert!(!may_read(READ, READ, (GROUP, 7, 0), 8, 8));
        assert!(may_read(READ, READ, (GROUP, 7, 0), 8, 1));
    }
}
