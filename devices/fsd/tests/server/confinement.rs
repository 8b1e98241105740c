//! Nothing outside the directory, and no change to a read-only one.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::guest::*;
use crate::site::{Site, snapshot, status};

/// Tries names and links that lead to `secret`.
pub fn assert_no_way_out(site: &Site, guest: &mut Guest) {
    let before = site.surroundings();
    let file = guest.node("file");
    let dir = guest.mkdir(ROOT, "dir").unwrap();
    let secret = site.outside().join("secret").display().to_string();
    for name in ["", ".", "..", "../secret", "dir/../../new", &secret] {
        let errors = [
            guest.lookup(ROOT, name).err(),
            guest.lookup(dir, name).err(),
            guest.create(ROOT, name).err(),
            guest.mkdir(ROOT, name).err(),
            guest.mkfifo(ROOT, name).err(),
            guest.symlink(ROOT, name, "x").err(),
            guest.link(file, ROOT, name).err(),
            guest.unlink(ROOT, name).err(),
            guest.rename((ROOT, "file"), (ROOT, name), 0).err(),
            guest.rename((ROOT, name), (ROOT, "taken"), 0).err(),
        ];
        assert_eq!(errors, [Some(Errno::INVAL); 10], "{name:?}");
    }
    for (name, target) in [("up", ".."), ("relative", "../secret"), ("absolute", &secret)] {
        let link = guest.symlink(ROOT, name, target).unwrap();
        assert_eq!(guest.lookup(link, "secret").err(), Some(Errno::NOTDIR));
        assert_eq!(guest.open(link, READ_ONLY), Err(Errno::LOOP));
        assert_eq!(guest.create(ROOT, name), Err(Errno::LOOP));
        assert!(guest.setattr(link, SetattrValid::SIZE, SetattrIn::default()).is_err());
        assert!(guest.setattr(link, SetattrValid::MODE, SetattrIn::default()).is_err());
        assert!(guest.setxattr(link, "user.a", b"a").is_err());
        let touched = guest.setattr(link, SetattrValid::MTIME, SetattrIn::default()).unwrap();
        assert_eq!((touched.mtime, touched.mode & libc::S_IFMT), (0, libc::S_IFLNK));
        assert_eq!(guest.link(link, dir, name), Ok(link));
    }
    assert_eq!(site.surroundings(), before);
}

#[test]
fn names_and_links_lead_nowhere_else() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    assert_no_way_out(&site, &mut guest);
}

#[test]
fn a_directory_that_becomes_a_link_is_not_followed() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let dir = guest.mkdir(ROOT, "dir").unwrap();
    fs::remove_dir(site.path("dir")).unwrap();
    symlink(site.outside(), site.path("dir")).unwrap();
    assert_eq!(guest.lookup(dir, "secret").err(), Some(Errno::NOENT));
}

#[test]
fn special_files_are_never_opened() {
    let site = Site::new();
    let (_server, mut guest) = site.serve_with(|options| options.dax = true);
    let fifo = guest.mkfifo(ROOT, "fifo").unwrap();
    assert_eq!(guest.open(fifo, READ_ONLY), Err(Errno::PERM));
    assert_eq!(guest.create(ROOT, "fifo"), Err(Errno::PERM));
    assert_eq!(guest.call(Opcode::Opendir, fifo, &[&[0; 8]]), Err(Errno::PERM));
    assert_eq!(guest.map(fifo, (0, 0), 4096, false), Err(Errno::NODEV));
    let truncated = guest.setattr(fifo, SetattrValid::SIZE, SetattrIn::default());
    assert_eq!(truncated.err(), Some(Errno::PERM));
}

#[test]
fn the_process_has_only_the_share_and_few_capabilities() {
    let site = Site::new();
    let (server, _guest) = site.serve_with(|options| options.read_only = true);
    let process = format!("/proc/{}", server.id());
    let mounts = fs::read_to_string(format!("{process}/mountinfo")).unwrap();
    assert_eq!(mounts.lines().count(), 1, "{mounts}");
    assert!(mounts.contains("share,=1 / ro,nosuid,nodev"), "{mounts}");
    let only = format!("{:016x}", CapabilitySet::DAC_OVERRIDE.bits());
    assert_eq!([status(&process, "CapPrm"), status(&process, "NoNewPrivs")], [&only, "1"]);
    let inode = |path| rustix::fs::stat(format!("{process}/{path}")).unwrap().st_ino;
    assert_eq!(inode("cwd/.."), inode("cwd"), "the rest of /proc is out of reach");
}

pub fn assert_read_only(site: &Site, guest: &mut Guest) {
    let before = snapshot(&site.share());
    let file = guest.node("file");
    let fh = guest.open_path("file", READ_ONLY);
    let hole = FallocateIn { fh, length: 4, mode: 3, ..Default::default() };
    let errors = [
        guest.open(file, READ_WRITE).err(),
        guest.open(file, libc::O_TRUNC.cast_unsigned()).err(),
        guest.write(fh, 0, b"x").err(),
        guest.create(ROOT, "new").err(),
        guest.mkdir(ROOT, "new").err(),
        guest.mkfifo(ROOT, "new").err(),
        guest.symlink(ROOT, "new", "file").err(),
        guest.link(file, ROOT, "new").err(),
        guest.unlink(ROOT, "file").err(),
        guest.rename((ROOT, "file"), (ROOT, "new"), 0).err(),
        guest.setattr(file, SetattrValid::MODE, SetattrIn::default()).err(),
        guest.setxattr(file, "user.a", b"a").err(),
        guest.call(Opcode::Removexattr, file, &[&c("user.a")]).err(),
        guest.call(Opcode::Fallocate, file, &[hole.as_slice()]).err(),
        guest.map(file, (0, 0), 4096, true).err(),
    ];
    assert_eq!(errors, [Some(Errno::ROFS); 15]);
    assert_eq!(guest.read(fh, 0, 100).unwrap(), b"contents");
    assert_eq!(snapshot(&site.share()), before);
}

#[test]
fn a_read_only_share_refuses_every_change() {
    let site = Site::new();
    let (_server, mut guest) = site.serve_with(|it| (it.read_only, it.dax) = (true, true));
    assert_read_only(&site, &mut guest);
}

#[test]
fn a_share_of_one_file_shows_and_changes_nothing_beside_it() {
    let site = Site::new();
    fs::write(site.path("sibling"), "secret").unwrap();
    let (_server, mut guest) = site.serve_with(|it| it.only_file = Some("file".into()));
    let file = guest.node("file");
    let fh = guest.open(file, READ_WRITE).unwrap();
    guest.write(fh, 0, b"C").unwrap();
    assert_eq!(site.text("file"), "Contents");

    let before = (
        snapshot(&site.share()),
        site.surroundings(),
        site.share().metadata().unwrap().permissions(),
    );
    assert_eq!(guest.lookup(ROOT, "sibling").err(), Some(Errno::NOENT));
    assert_eq!(guest.list(ROOT), []);
    let refused = [
        guest.open(ROOT, READ_ONLY).err(),
        guest.create(ROOT, "new").err(),
        guest.link(file, ROOT, "new").err(),
        guest.unlink(ROOT, "file").err(),
        guest.rename((ROOT, "file"), (ROOT, "sibling"), 0).err(),
        guest.chmod(ROOT, 0o777).err(),
        guest.setxattr(ROOT, "user.a", b"b").err(),
    ];
    assert_eq!(refused, [Some(Errno::ACCESS); 7]);
    assert_eq!(
        (
            snapshot(&site.share()),
            site.surroundings(),
            site.share().metadata().unwrap().permissions()
        ),
        before
    );
}
