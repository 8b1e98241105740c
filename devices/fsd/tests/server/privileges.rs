//! The guest sees its set-ID bits, devices and capabilities, and the host gets none of them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::fs::XattrFlags;
use rustix::io::Errno;
use turnstile_fsd::Cache;

use crate::guest::*;
use crate::host::Host;
use crate::site::Site;

const CAPABILITY: &str = "security.capability";

/// `cap_net_raw+ep`, in revision 2.
const NET_RAW: [u8; 20] = [1, 0, 0, 2, 0, 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

const DEV_MEM: u32 = 0x101;

fn host_mode(site: &Site, name: &str) -> u32 {
    fs::symlink_metadata(site.path(name)).unwrap().mode()
}

fn has_host_capability(site: &Site, name: &str) -> bool {
    rustix::fs::getxattr(site.path(name), CAPABILITY, &mut [0; 64]).is_ok()
}

#[test]
fn they_last_for_guests_and_never_reach_the_host() {
    for ordinary_user in [false, true] {
        let host = Host { ordinary_user, forbidden: &[] };
        let site = Site::new();
        host.run(&site, &[], |guest| {
            let file = guest.node("file");
            guest.chmod(file, 0o6755).unwrap();
            guest.setxattr(file, CAPABILITY, &NET_RAW).unwrap();
            guest.mknod(ROOT, "born", libc::S_IFREG | 0o4555, 0).unwrap();
            guest.mknod(ROOT, "mem", libc::S_IFCHR | 0o666, DEV_MEM).unwrap();
            let dir = guest.mkdir(ROOT, "dir").unwrap();
            guest.chmod(dir, 0o2775).unwrap();
            assert_eq!(guest.setxattr(file, "user.turnstile.stat", b"::0:0"), Err(Errno::PERM));
            assert_eq!(guest.setxattr(file, "security.selinux", b"a"), Err(Errno::PERM));
        });
        let names = ["file", "born", "mem", "dir"];
        let on_host = names.map(|name| host_mode(&site, name));
        assert_eq!(on_host, [0o100755, 0o100555, 0o100644, 0o42775]);
        assert!(!has_host_capability(&site, "file"));

        host.run(&site, &[], |guest| {
            let in_guest = names.map(|name| guest.attr(name).mode);
            assert_eq!(in_guest, [0o106755, 0o104555, 0o20666, 0o42775]);
            assert_eq!(guest.attr("mem").rdev, DEV_MEM);
            let listed = guest.list(ROOT).into_iter().find(|entry| entry.0 == b"mem");
            assert_eq!(listed.unwrap().2, u32::from(libc::DT_CHR));
            let file = guest.node("file");
            assert_eq!(guest.getxattr(file, CAPABILITY, 64).unwrap(), NET_RAW);
            let xattrs = guest.call(Opcode::Listxattr, file, &[4096u64.as_slice()]).unwrap();
            let xattrs = String::from_utf8(xattrs).unwrap();
            assert!(xattrs.contains(CAPABILITY) && !xattrs.contains("turnstile"), "{xattrs}");
            guest.call(Opcode::Removexattr, file, &[&c(CAPABILITY)]).unwrap();
            assert_eq!(guest.getxattr(file, CAPABILITY, 64), Err(Errno::NODATA));
            assert_eq!(guest.chown(file, 7, 7).unwrap().mode, 0o100755);
        });
    }
}

#[test]
fn a_set_id_program_of_the_hosts_is_stripped_before_the_guest_changes_it() {
    let changes: [fn(&mut Guest, u64); 6] = [
        |guest, node| assert!(guest.open(node, READ_WRITE).is_ok()),
        |guest, node| guest.map(node, (0, 0), 4096, true).unwrap(),
        |guest, node| assert!(guest.setattr(node, SetattrValid::SIZE, Default::default()).is_ok()),
        |guest, node| assert!(guest.chmod(node, 0o4750).is_ok()),
        |guest, node| {
            let dir = guest.mkdir(ROOT, "public").unwrap();
            guest.link(node, dir, "link").unwrap();
        },
        |guest, _| {
            let dir = guest.mkdir(ROOT, "public").unwrap();
            guest.rename((ROOT, "file"), (dir, "file"), 0).unwrap();
            guest.rename((dir, "file"), (ROOT, "file"), 0).unwrap();
        },
    ];
    for change in changes {
        let site = Site::new();
        let (_server, mut guest) = site.serve_with(|options| options.dax = true);
        fs::set_permissions(site.path("file"), Permissions::from_mode(0o4750)).unwrap();
        let node = guest.node("file");
        guest.open(node, READ_ONLY).unwrap();
        assert_eq!(host_mode(&site, "file"), 0o104750);
        change(&mut guest, node);
        assert_eq!(host_mode(&site, "file"), 0o100750);
        assert_eq!(guest.attr("file").mode, 0o104750);
    }
}

#[test]
fn records_that_others_could_have_written_count_for_nothing() {
    let site = Site::new();
    fs::set_permissions(site.path("file"), Permissions::from_mode(0o666)).unwrap();
    for (name, value) in [("stat", &b"::24000:257"[..]), ("capability", &NET_RAW)] {
        let name = format!("user.turnstile.{name}");
        rustix::fs::setxattr(site.path("file"), name, value, XattrFlags::empty()).unwrap();
    }
    let (_server, mut guest) = site.serve();
    let file = guest.node("file");
    for mode in [0o100666, 0o100755] {
        assert_eq!(guest.getattr(file).unwrap().mode, mode);
        assert_eq!(guest.getxattr(file, CAPABILITY, 64), Err(Errno::NODATA));
        guest.chmod(file, 0o755).unwrap();
    }
}

#[test]
fn a_file_is_closed_to_others_on_the_host_only_while_it_has_privileges() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let on_host = || fs::metadata(site.path("file")).map(|it| (it.uid(), it.mode())).unwrap();
    let file = guest.node("file");
    guest.chown(file, 7, 8).unwrap();
    guest.chmod(file, 0o777).unwrap();
    let before = on_host();
    guest.setxattr(file, CAPABILITY, &NET_RAW).unwrap();
    assert_eq!(on_host(), (rustix::process::geteuid().as_raw(), 0o100755));
    let seen = guest.getattr(file).unwrap();
    assert_eq!((seen.uid, seen.gid, seen.mode), (7, 8, 0o100777));
    assert_eq!(guest.getxattr(file, CAPABILITY, 64).unwrap(), NET_RAW);
    guest.call(Opcode::Removexattr, file, &[&c(CAPABILITY)]).unwrap();
    assert_eq!(on_host(), before);
}

#[test]
fn a_write_to_an_uncached_file_takes_its_capabilities() {
    let site = Site::new();
    let (_server, mut guest) = site.serve_with(|options| options.cache = Cache::Never);
    let (file, handle) = guest.create(ROOT, "program").unwrap();
    guest.setxattr(file, CAPABILITY, &NET_RAW).unwrap();
    guest.write(handle, 0, b"x").unwrap();
    assert_eq!(guest.getxattr(file, CAPABILITY, 64), Err(Errno::NODATA));
}

#[test]
fn only_the_privileged_path_passes_them_on() {
    let site = Site::new();
    let paths = ["pods/1/root/file", "pods/1/root/bin/file", "pods/1/data/file", "pods/root/file"];
    for path in paths {
        fs::create_dir_all(site.path(path).parent().unwrap()).unwrap();
        fs::write(site.path(path), "").unwrap();
    }
    let (_server, mut guest) =
        site.serve_with(|options| options.privileged = Some("pods/*/root".into()));
    for path in paths {
        let node = guest.node(path);
        assert_eq!(guest.chmod(node, 0o4755).unwrap().mode, 0o104755);
    }
    assert_eq!(paths.map(|path| host_mode(&site, path)), [0o104755, 0o104755, 0o100755, 0o100755]);
}
