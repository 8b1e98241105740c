//! POSIX ACLs reach the guest, follow the mode, and are inherited.

use rustix::io::Errno;

use crate::guest::*;
use crate::host::Host;
use crate::site::Site;

const ACCESS: &str = "system.posix_acl_access";
const DEFAULT: &str = "system.posix_acl_default";

/// An ACL with these permissions for the owner, user 1000, the group, the mask and all others.
fn acl(permissions: [u16; 5]) -> Vec<u8> {
    let subjects = [(1u16, u32::MAX), (2, 1000), (4, u32::MAX), (0x10, u32::MAX), (0x20, u32::MAX)];
    let mut value = 2u32.to_le_bytes().to_vec();
    for ((tag, id), granted) in subjects.into_iter().zip(permissions) {
        value.extend([&tag.to_le_bytes()[..], &granted.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    value
}

#[test]
fn an_acl_follows_the_mode_and_lasts() {
    for ordinary_user in [false, true] {
        let host = Host { ordinary_user, forbidden: &[] };
        let site = Site::new();
        host.run(&site, &[], |guest| {
            assert_ne!(u64::from(guest.mount().flags) & FsOptions::POSIX_ACL.bits(), 0);
            let file = guest.node("file");
            guest.setxattr(file, ACCESS, &acl([6, 6, 0, 6, 0])).unwrap();
            assert_eq!(guest.getattr(file).unwrap().mode, 0o100660);
            guest.chmod(file, 0o2744).unwrap();
        });
        host.run(&site, &[], |guest| {
            const KILL_SGID: u64 = 1;
            let file = guest.node("file");
            assert_eq!(guest.getxattr(file, ACCESS, 4096), Ok(acl([7, 6, 0, 4, 4])));
            guest.setxattr(file, ACCESS, &acl([7, 5, 0, 5, 0])).unwrap();
            assert_eq!(guest.getattr(file).unwrap().mode, 0o102750);
            guest.setxattr_with(file, ACCESS, &acl([7, 4, 0, 5, 0]), KILL_SGID).unwrap();
            assert_eq!(guest.getattr(file).unwrap().mode, 0o100750);
            guest.call(Opcode::Removexattr, file, &[&c(ACCESS)]).unwrap();
            assert_eq!(guest.getxattr(file, ACCESS, 4096), Err(Errno::NODATA));
        });
    }
}

#[test]
fn a_default_acl_is_inherited_in_place_of_the_umask() {
    for ordinary_user in [false, true] {
        Host { ordinary_user, forbidden: &[] }.run(&Site::new(), &[], |guest| {
            let default = acl([7, 7, 5, 7, 0]);
            let dir = guest.mkdir(ROOT, "dir").unwrap();
            guest.setxattr(dir, DEFAULT, &default).unwrap();
            let below = guest.mkdir(dir, "below").unwrap();
            assert_eq!(guest.getxattr(below, DEFAULT, 4096), Ok(default));
            let (file, _) = guest.create(below, "file").unwrap();
            assert_eq!(guest.getattr(file).unwrap().mode, 0o100660);
            assert_eq!(guest.getxattr(file, ACCESS, 4096), Ok(acl([6, 7, 5, 6, 0])));
        });
    }
}
