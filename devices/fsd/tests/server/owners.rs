//! An ordinary user's share keeps the guest's owners from run to run.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::guest::*;
use crate::host::Host;
use crate::site::Site;

fn owner(guest: &mut Guest, path: &str) -> (u32, u32) {
    let attr = guest.attr(path);
    (attr.uid, attr.gid)
}

fn make_files(guest: &mut Guest) {
    let team = guest.mkdir(ROOT, "team").unwrap();
    guest.chown(team, 0, 50).unwrap();
    guest.chmod(team, 0o2777).unwrap();
    let given = guest.symlink(ROOT, "given", "file").unwrap();
    guest.chown(given, 33, 34).unwrap();
    // As dpkg unpacks a set-group-ID program.
    let program = guest.mknod(ROOT, "program", libc::S_IFREG, 0).unwrap();
    assert_eq!(guest.chown(program, 0, 42).unwrap().gid, 42);
    guest.open(program, READ_WRITE).unwrap();
    guest.chmod(program, 0o2755).unwrap();
    guest.user = (1000, 100);
    guest.mknod(ROOT, "read-only", libc::S_IFREG | 0o444, 0).unwrap();
    guest.create(team, "shared").unwrap();
    guest.mkfifo(ROOT, "fifo").unwrap();
    guest.symlink(ROOT, "link", "file").unwrap();
    guest.rename((ROOT, "link"), (team, "moved"), 0).unwrap();
}

pub fn assert_owners_last(host: Host) {
    let site = Site::new();
    host.run(&site, &[], make_files);
    let expected = [
        ("team", (0, 50)),
        ("program", (0, 42)),
        ("given", (33, 34)),
        ("read-only", (1000, 100)),
        ("team/shared", (1000, 50)),
        ("fifo", (1000, 100)),
        ("team/moved", (1000, 100)),
    ];
    for (flags, unrecorded) in [(&[][..], (0, 0)), (&["--owner=7:8"], (7, 8))] {
        host.run(&site, flags, |guest| {
            assert_eq!(expected.map(|(path, _)| (path, owner(guest, path))), expected);
            assert_eq!(owner(guest, "file"), unrecorded);
        });
    }
    let on_host = |path: &str| fs::symlink_metadata(site.path(path)).unwrap();
    assert!(expected.iter().all(|(path, _)| on_host(path).uid() == on_host("file").uid()));
    assert_eq!(on_host("read-only").mode(), 0o100444);
}

#[test]
fn owners_last_in_a_user_namespace() {
    assert_owners_last(Host { ordinary_user: true, forbidden: &[] });
}

#[test]
fn a_removed_link_leaves_no_record() {
    let site = Site::new();
    Host { ordinary_user: true, forbidden: &[] }.run(&site, &[], |guest| {
        let has_record =
            || rustix::fs::getxattr(site.share(), "user.turnstile.links", &mut [0; 64]).is_ok();
        guest.user = (1000, 100);
        guest.symlink(ROOT, "link", "file").unwrap();
        assert!(has_record());
        guest.unlink(ROOT, "link").unwrap();
        assert!(!has_record());
    });
}
