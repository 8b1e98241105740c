//! `turnstile-fsd` by itself, and on hosts that give it less.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};

use crate::confinement::{assert_no_way_out, assert_read_only};
use crate::guest::*;
use crate::host::{Host, PROGRAM, end};
use crate::owners::assert_owners_last;
use crate::site::Site;

#[test]
fn flags_reach_the_guest() {
    let flags = ["--dax", "--dax-window=4", "--queues=2", "--writeback", "--cache=always"];
    Host::default().with_guest(&flags, |_, guest| {
        let mount = guest.mount();
        assert_eq!((guest.window_size, guest.rings.len()), (Some(4 << 20), 3));
        assert_eq!((mount.max_pages, mount.max_write), (256, 1 << 20));
        assert_ne!(u64::from(mount.flags) & FsOptions::WRITEBACK_CACHE.bits(), 0);
        assert_eq!(guest.lookup(ROOT, "file").unwrap().entry_valid, 86400);
    });
    let untuned = ["--dax", "--no-poll", "--no-large-requests", "--no-dax-readahead"];
    Host::default().with_guest(&untuned, |_, guest| {
        assert_eq!(u64::from(guest.mount().flags) & FsOptions::MAX_PAGES.bits(), 0);
        let file = guest.node("file");
        assert_eq!(guest.map(file, (0, 0), 4096, false), Ok(()));
    });
}

#[test]
fn the_debug_log_has_each_step() {
    let site = Site::new();
    let (child, stream) = Host::default().start(&site, &["--log-level=debug"]);
    drop(Guest::new(stream));
    let (status, log) = end(child);
    assert_eq!(status, Some(0));
    for step in ["waiting for a VMM", "confined", "queue 1 starts", "has mounted", "has hung up"] {
        assert!(log.contains(step), "{step}: {log}");
    }
    assert!(log.lines().all(|line| line.starts_with("turnstile-fsd: ")), "{log}");
}

#[test]
fn a_file_in_the_sockets_place_is_left_alone() {
    let site = Site::new();
    let mut command = Command::new(PROGRAM);
    command.arg("--socket").arg(site.path("file")).arg("--dir").arg(site.share());
    let (status, message) = end(command.stderr(Stdio::piped()).spawn().unwrap());
    assert_eq!(status, Some(2));
    assert!(message.contains("file: it exists, and is not a socket"), "{message}");
    assert_eq!(site.text("file"), "contents");
}

#[test]
fn an_ordinary_users_files_belong_to_the_guests_root() {
    Host { ordinary_user: true, forbidden: &[] }.with_guest(&[], |site, guest| {
        let (file, _) = guest.create(ROOT, "new").unwrap();
        let owner = |name| fs::metadata(site.path(name)).unwrap().uid();
        assert_eq!((guest.getattr(file).unwrap().uid, owner("new")), (0, owner("file")));
        let mut give = |uid| {
            guest.setattr(file, SetattrValid::UID, SetattrIn { uid, ..Default::default() }).err()
        };
        assert_eq!([give(0), give(1000)], [None, None]);
        fs::set_permissions(site.path("new"), Permissions::from_mode(0o000)).unwrap();
        assert!(guest.open(file, READ_WRITE).is_ok());
        assert_no_way_out(site, guest);
    });
}

#[test]
fn without_namespaces_it_needs_landlock() {
    // SAFETY: with this flag the call only returns a version.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, 1) };
    for ordinary_user in [false, true] {
        let host = Host { ordinary_user, forbidden: &[libc::SYS_unshare] };
        if version >= 2 {
            host.with_guest(&[], assert_no_way_out);
            host.with_guest(&["--ro", "--dax"], assert_read_only);
            assert_owners_last(Host { ordinary_user: true, ..host });
        } else {
            assert_refuses(host);
        }
    }
}

#[test]
fn with_neither_it_refuses_to_serve() {
    let forbidden = &[libc::SYS_unshare, libc::SYS_landlock_create_ruleset];
    assert_refuses(Host { ordinary_user: false, forbidden });
}

fn assert_refuses(host: Host) {
    let site = Site::new();
    let (child, _stream) = host.start(&site, &[]);
    let (status, message) = end(child);
    assert_eq!(status, Some(125));
    assert!(message.contains("cannot confine") && message.contains("Allow user"), "{message}");
}
