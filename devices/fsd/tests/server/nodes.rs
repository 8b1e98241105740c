//! Files stay in reach, though only a few keep a descriptor.

use std::fs::{self, File};

use rustix::io::Errno;

use crate::guest::*;
use crate::site::{Site, descriptors, status};

/// Makes the guest use `count` new files, and returns their nodes.
fn use_files(site: &Site, guest: &mut Guest, dir: &str, count: usize) -> Vec<u64> {
    fs::create_dir(site.path(dir)).unwrap();
    for name in 0..count {
        File::create(site.path(format!("{dir}/{name}"))).unwrap();
    }
    let dir = guest.node(dir);
    let entries = guest.list(dir);
    assert_eq!(entries.len(), count + 2);
    let nodes: Vec<_> = entries.into_iter().map(|entry| entry.1).filter(|&n| n != 0).collect();
    assert_eq!(nodes.len(), count);
    for &node in &nodes {
        assert_eq!(guest.getattr(node).unwrap().size, 0);
    }
    nodes
}

fn crowd_out(site: &Site, guest: &mut Guest) {
    use_files(site, guest, "crowd", 1100);
}

#[test]
fn descriptors_stay_bounded_on_thirty_thousand_files() {
    let site = Site::new();
    let (server, mut guest) = site.serve();
    let idle = descriptors(server.id());
    let table_size = || status(format!("/proc/{}", server.id()), "FDSize");
    let size_at_start = table_size();
    let dirs: Vec<_> =
        (0..30).map(|n| use_files(&site, &mut guest, &n.to_string(), 1000)).collect();
    assert!(descriptors(server.id()) <= idle + 1024);
    assert_eq!(table_size(), size_at_start, "a table that grows stalls the queue");
    assert!(dirs.iter().all(|nodes| guest.getattr(nodes[0]).is_ok()));
    guest.call(Opcode::Destroy, 0, &[]).unwrap();
    assert_eq!(descriptors(server.id()), idle);
}

#[test]
fn nodes_follow_the_guests_renames_links_and_removals() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    fs::create_dir_all(site.path("a/b")).unwrap();
    let paths = ["a/b/deep", "left", "right", "linked", "removed", "replaced", "winner"];
    let nodes = paths.map(|path| {
        fs::write(site.path(path), path).unwrap();
        guest.node(path)
    });
    guest.rename((ROOT, "a"), (ROOT, "z"), 0).unwrap();
    guest.rename((ROOT, "left"), (ROOT, "right"), libc::RENAME_EXCHANGE).unwrap();
    guest.link(nodes[3], ROOT, "twin").unwrap();
    guest.rename((ROOT, "linked"), (ROOT, "twin"), 0).unwrap();
    guest.unlink(ROOT, "twin").unwrap();
    guest.unlink(ROOT, "removed").unwrap();
    guest.rename((ROOT, "winner"), (ROOT, "replaced"), 0).unwrap();
    crowd_out(&site, &mut guest);
    for (node, path) in nodes.into_iter().zip(paths) {
        let handle = guest.open(node, READ_ONLY).unwrap();
        assert_eq!(guest.read(handle, 0, 100).unwrap(), path.as_bytes());
    }
}

#[test]
fn what_the_host_moved_is_stale_until_looked_up_but_open_files_stay() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let moved = guest.node("file");
    let (open, _) = guest.create(ROOT, "open").unwrap();
    fs::rename(site.path("file"), site.path("moved")).unwrap();
    fs::write(site.path("file"), "another").unwrap();
    fs::remove_file(site.path("open")).unwrap();
    crowd_out(&site, &mut guest);
    assert_eq!(guest.getattr(moved).err(), Some(Errno::STALE));
    assert_eq!(guest.node("moved"), moved);
    assert_eq!(guest.getattr(moved).unwrap().size, 8);
    assert_eq!(guest.getattr(open).unwrap().nlink, 0);
}

#[test]
fn files_that_the_guest_forgets_do_not_crowd_out_its_working_directory() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let dir = guest.mkdir(ROOT, "dir").unwrap();
    fs::rename(site.path("dir"), site.path("moved")).unwrap();
    for _ in 0..1100 {
        let node = guest.node("file");
        guest.forget(node, 1);
    }
    guest.mkdir(dir, "below").unwrap();
    assert!(site.path("moved/below").is_dir());
}

#[test]
fn a_removed_file_is_let_go_with_its_last_lookup() {
    let site = Site::new();
    let (server, mut guest) = site.serve();
    let idle = descriptors(server.id());
    let [node, _] = [guest.node("file"), guest.node("file")];
    guest.unlink(ROOT, "file").unwrap();
    guest.forget(node, 1);
    assert_eq!(guest.getattr(node).unwrap().nlink, 0);
    guest.forget(node, 1);
    assert_eq!(guest.getattr(node).err(), Some(Errno::STALE));
    assert_eq!(descriptors(server.id()), idle);
}

#[test]
fn a_root_has_stand_ins_for_what_it_lacks() {
    let site = Site::new();
    let (_server, mut guest) =
        site.serve_with(|it| it.stand_ins = vec!["proc".into(), "etc".into()]);
    let proc = guest.node("proc");
    assert_eq!(guest.lookup(proc, "hosts").err(), Some(Errno::NOENT));
    assert_eq!(guest.getxattr(proc, "system.posix_acl_access", 0), Err(Errno::NODATA));
    assert_eq!(guest.attr("etc/hosts").mode, libc::S_IFREG);
    fs::create_dir(site.path("etc")).unwrap();
    assert_eq!(guest.attr("etc/hosts").mode, libc::S_IFREG);
    fs::write(site.path("etc/hosts"), "real").unwrap();
    assert_eq!(guest.attr("etc/hosts").size, 4);
}

#[test]
fn a_stand_in_on_the_way_to_the_modules_becomes_real_when_the_guest_writes_there() {
    let site = Site::new();
    fs::create_dir(site.path("usr")).unwrap();
    let paths = ["proc", "usr/lib", "usr/lib/modules"];
    let (_server, mut guest) = site.serve_with(|it| it.stand_ins = paths.map(String::from).into());
    assert_eq!(guest.lookup(ROOT, "lib").err(), Some(Errno::NOENT));
    let [proc, made_up] = ["proc", "usr/lib/modules"].map(|path| guest.node(path));
    assert!(!site.path("usr/lib").exists());
    assert_eq!([proc, made_up].map(|dir| guest.opendir(dir).is_ok()), [false, true]);

    assert_eq!([proc, made_up].map(|dir| guest.mkdir(dir, "new")), [Err(Errno::STALE); 2]);
    let real = guest.node("usr/lib/modules");
    guest.mkdir(real, "new").unwrap();
    assert!(site.path("usr/lib/modules/new").is_dir() && !site.path("proc").exists());
}

#[test]
fn a_known_name_shows_what_the_host_has_changed_or_put_there() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let first = guest.node("file");
    fs::write(site.path("file"), "longer contents").unwrap();
    let again = guest.lookup(ROOT, "file").unwrap();
    assert_eq!((again.nodeid, again.attr.size), (first, 15));
    guest.forget(first, 1);
    guest.getattr(first).unwrap();

    fs::remove_file(site.path("file")).unwrap();
    assert_eq!(guest.lookup(ROOT, "file").err(), Some(Errno::NOENT));
    fs::write(site.path("file"), "new").unwrap();
    assert_ne!(guest.node("file"), first);
}

#[test]
fn a_handle_shows_the_same_records_as_its_node() {
    const BY_HANDLE: u32 = 1;
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let (node, fh) = guest.create(ROOT, "program").unwrap();
    guest.chmod(node, 0o4755).unwrap();
    let request = GetattrIn { flags: BY_HANDLE, dummy: 0, fh };
    let mut mode_of = |node| {
        let reply = guest.call(Opcode::Getattr, node, &[request.as_slice()]).unwrap();
        parse::<AttrOut>(&reply).attr.mode
    };
    assert_eq!(mode_of(node), libc::S_IFREG | 0o4755);
    assert_eq!(mode_of(ROOT) & (libc::S_IFMT | libc::S_ISUID), libc::S_IFDIR);
}
