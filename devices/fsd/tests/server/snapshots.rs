//! A new server takes a saved session over, and the guest notices nothing but the host's changes.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{FlockOperation, OFlags, fcntl_getfl, fcntl_lock, flock};
use rustix::io::Errno;
use turnstile_fsd::{Options, Server};
use vhost::vhost_user::VhostUserFrontend;
use vhost::{VhostBackend, VhostUserDirtyLogRegion};

use crate::guest::*;
use crate::host::{Host, PROGRAM, end};
use crate::locks::{self, Process, assert_all_wait, host_file, next_answer, set, start_waiting};
use crate::site::{Site, descriptors, eventually};

const TMPFILE: u32 = 51;
const STATX: u32 = 52;
const PAGE: u64 = 4096;

/// A new server, and a guest that has only connected to it.
fn connect(site: &Site, adjust: impl FnOnce(&mut Options)) -> (Server, Guest) {
    let mut options = Options::new(site.share());
    adjust(&mut options);
    let (server, stream) = Server::spawn(&options).unwrap();
    (server, Guest::connect(stream))
}

fn clone_with(
    site: &Site,
    snapshot: &Snapshot,
    adjust: impl FnOnce(&mut Options),
) -> (Server, Guest) {
    let (server, mut guest) = connect(site, adjust);
    guest.restore(snapshot);
    (server, guest)
}

fn clone(site: &Site, snapshot: &Snapshot) -> (Server, Guest) {
    clone_with(site, snapshot, |_| ())
}

fn with_dax(options: &mut Options) {
    options.dax = true;
}

fn warnings(server: &Server) -> String {
    server.report_file().read().warnings.join("\n")
}

fn error(server: &Server) -> String {
    server.report_file().read().error.unwrap()
}

/// Returns the node and a handle.
fn create_temporary(guest: &mut Guest, dir: u64) -> (u64, u64) {
    let request = CreateIn { flags: READ_WRITE, mode: 0o100640, umask: 0, fuse_flags: 0 };
    let written = guest.send(&guest.message(TMPFILE, dir, &[request.as_slice(), &c("/")]));
    let reply = guest.reply(written).unwrap();
    (parse::<EntryOut>(&reply).nodeid, parse::<OpenOut>(&reply[size_of::<EntryOut>()..]).fh)
}

/// The offsets in the window and in the file, the length and the writability of each mapping, with its file.
fn mappings(guest: &Guest) -> Vec<((u64, u64, u64, bool), File)> {
    let messages = std::mem::take(&mut guest.window.lock().unwrap().messages);
    let mut mappings = Vec::new();
    for (request, file) in messages {
        let file = file.unwrap();
        let is_writable = fcntl_getfl(&file).unwrap().contains(OFlags::RDWR);
        assert_eq!(request.flags != 0, is_writable);
        mappings.push(((request.shm_offset, request.fd_offset, request.len, is_writable), file));
    }
    mappings.sort_by_key(|(place, _)| *place);
    mappings
}

#[test]
fn nodes_keep_their_ids_and_counts_and_are_opened_only_when_used() {
    let site = Site::new();
    fs::create_dir_all(site.path("a/b")).unwrap();
    fs::hard_link(site.path("file"), site.path("a/link")).unwrap();
    let (_server, mut guest) = site.serve();
    let dir = guest.node("a/b");
    let nodes: Vec<_> = (0..200).map(|n| guest.mkfifo(dir, &n.to_string()).unwrap()).collect();
    let file = guest.node("file");
    assert_eq!(guest.node("file"), file);
    let snapshot = guest.save();

    let (server, mut guest) = clone(&site, &snapshot);
    assert!(descriptors(server.id()) < 50);
    // A node that has not been used yet is saved again.
    let (_server, mut guest) = clone(&site, &guest.save());
    let inode = fs::metadata(site.path("a/b/199")).unwrap().ino();
    assert_eq!(guest.getattr(nodes[199]).unwrap().ino, inode);
    assert_eq!(guest.node("a/b/7"), nodes[7]);
    assert_eq!(guest.node("a/link"), file, "a hard link that the guest had not seen");
    guest.rename((dir, "8"), (ROOT, "moved"), 0).unwrap();
    assert_eq!(guest.node("moved"), nodes[8]);
    assert!(guest.mkdir(ROOT, "new").unwrap() > file);
    guest.forget(file, 2);
    assert!(guest.getattr(file).is_ok());
    guest.forget(file, 1);
    assert_eq!(guest.getattr(file).map(drop), Err(Errno::STALE));
}

#[test]
fn what_was_agreed_on_and_the_stand_ins_stay() {
    let site = Site::new();
    let writeback = |options: &mut Options| options.writeback = true;
    let (_server, mut guest) = site.serve_with(|options| {
        writeback(options);
        options.stand_ins = vec!["proc".into(), "sys".into()];
    });
    let sys = guest.node("sys");
    let (_server, mut guest) = clone_with(&site, &guest.save(), writeback);
    assert!(guest.getattr(sys).is_ok());
    assert_eq!(guest.node("sys"), sys);
    // The request has the form of FUSE_SETXATTR_EXT.
    let file = guest.node("file");
    guest.setxattr(file, "user.a", b"value").unwrap();
    assert_eq!(guest.getxattr(file, "user.a", 64).unwrap(), b"value");
    // With write-back, a file that is open for writing can be read.
    let fh = guest.open(file, libc::O_WRONLY.cast_unsigned()).unwrap();
    assert_eq!(guest.read(fh, 0, 64).unwrap(), b"contents");
}

#[test]
fn open_files_and_directories_stay_open_even_if_the_host_had_moved_them() {
    let site = Site::new();
    fs::create_dir(site.path("dir")).unwrap();
    let (_server, mut guest) = site.serve();
    let writer = guest.open_path("file", READ_WRITE);
    let reader = guest.open_path("file", READ_ONLY);
    let opened = guest.call(Opcode::Opendir, ROOT, &[OpenIn::default().as_slice()]).unwrap();
    let listing = ReadIn { fh: parse::<OpenOut>(&opened).fh, size: 4096, ..Default::default() };
    fs::rename(site.path("file"), site.path("dir/rotated")).unwrap();
    let entries = guest.call(Opcode::Readdir, ROOT, &[listing.as_slice()]).unwrap();
    let snapshot = guest.save();
    guest.write(writer, 0, b"C").unwrap();

    let (server, mut guest) = clone(&site, &snapshot);
    assert_eq!(warnings(&server), "");
    guest.write(writer, 8, b"!").unwrap();
    assert_eq!(site.text("dir/rotated"), "Contents!");
    assert_eq!(guest.write(reader, 0, b"x"), Err(Errno::BADF));
    assert_eq!(guest.call(Opcode::Readdir, ROOT, &[listing.as_slice()]).unwrap(), entries);
    assert!(guest.open_path("dir/rotated", READ_ONLY) > listing.fh);
    fs::remove_file(site.path("dir/rotated")).unwrap();
    assert_eq!(guest.read(reader, 0, 64).unwrap(), b"Contents!");
}

#[test]
fn each_clone_gets_its_own_copy_of_a_deleted_file_as_root_and_as_a_user() {
    const FAR: u64 = 1 << 32;
    let hosts = [
        Host::default(),
        Host { ordinary_user: true, forbidden: &[] },
        Host { ordinary_user: true, forbidden: &[libc::SYS_unshare] },
    ];
    for host in hosts {
        let site = Site::new();
        let (original, stream) = host.start(&site, &[]);
        let mut guest = Guest::new(stream);
        let dir = guest.mkdir(ROOT, "dir").unwrap();
        let (node, deleted) = guest.create(dir, "deleted").unwrap();
        let long: Vec<u8> = (0..600_000u32).map(|n| (n % 251) as u8).collect();
        guest.write(deleted, 0, &long).unwrap();
        guest.write(deleted, FAR, b"far").unwrap();
        guest.setxattr(node, "user.a", b"value").unwrap();
        guest.chown(node, 12, 34).unwrap();
        guest.chmod(node, 0o4450).unwrap();
        guest.unlink(dir, "deleted").unwrap();
        let (temporary_node, temporary) = create_temporary(&mut guest, dir);
        guest.write(temporary, 0, b"temporary").unwrap();
        let removed_by_host = guest.open_path("file", READ_ONLY);
        fs::remove_file(site.path("file")).unwrap();
        let fifo = guest.mkfifo(ROOT, "fifo").unwrap();
        guest.unlink(ROOT, "fifo").unwrap();
        let shown = |it: Attr| (it.mode, it.uid, it.gid, it.nlink, it.size, it.mtime, it.mtimensec);
        let before = [node, fifo].map(|node| shown(guest.getattr(node).unwrap()));
        let snapshot = guest.save();
        assert!(snapshot.state.len() < 1 << 20, "holes take no room");
        drop(guest);
        assert_eq!(end(original), (Some(0), String::new()));

        fs::write(site.path("file"), "another").unwrap();
        let mut clones = [(); 2].map(|()| {
            let (server, stream) = host.start(&site, &[]);
            let mut guest = Guest::connect(stream);
            guest.restore(&snapshot);
            (server, guest)
        });
        for (number, (_, guest)) in (b'0'..).zip(&mut clones) {
            assert_eq!([node, fifo].map(|node| shown(guest.getattr(node).unwrap())), before);
            assert!(guest.read(deleted, 0, 600_000).unwrap() == long);
            assert_eq!(guest.read(deleted, FAR - 1, 64).unwrap(), b"\0far");
            assert_eq!(guest.getxattr(node, "user.a", 64).unwrap(), b"value");
            assert_eq!(guest.read(removed_by_host, 0, 64).unwrap(), b"contents");
            guest.write(temporary, 9, &[number]).unwrap();
        }
        for (number, (server, mut guest)) in clones.into_iter().enumerate() {
            guest.link(temporary_node, dir, &number.to_string()).unwrap();
            assert_eq!(site.text(&format!("dir/{number}")), format!("temporary{number}"));
            drop(guest);
            assert_eq!(end(server), (Some(0), String::new()));
        }
    }
}

#[test]
fn a_read_only_share_keeps_a_deleted_file_in_memory() {
    let site = Site::new();
    let read_only = |options: &mut Options| options.read_only = true;
    let (_server, mut guest) = site.serve_with(read_only);
    let fh = guest.open_path("file", READ_ONLY);
    fs::remove_file(site.path("file")).unwrap();
    let (_server, mut guest) = clone_with(&site, &guest.save(), read_only);
    let (server, mut guest) = clone_with(&site, &guest.save(), read_only);
    assert_eq!(guest.read(fh, 0, 64).unwrap(), b"contents");
    assert_eq!(warnings(&server), "");
}

#[test]
fn a_file_that_was_replaced_or_removed_is_stale_and_never_another() {
    type Change = fn(&Site);
    let changes: [(Change, &str); 4] = [
        (|site| fs::remove_file(site.path("file")).unwrap(), "removed"),
        (
            // ext4 gives the new file the old one's inode number.
            |site| {
                fs::remove_file(site.path("file")).unwrap();
                fs::write(site.path("file"), "CONTENTS").unwrap();
            },
            "replaced",
        ),
        (
            |site| {
                fs::remove_file(site.path("file")).unwrap();
                symlink("../secret", site.path("file")).unwrap();
            },
            "replaced",
        ),
        (|site| fs::rename(site.path("file"), site.outside().join("file")).unwrap(), "moved"),
    ];
    for (change, cause) in changes {
        let site = Site::new();
        let (server, mut guest) = site.serve_with(with_dax);
        let node = guest.node("file");
        let unopened = guest.save();
        let process = Process::open(&mut guest, 1, READ_WRITE);
        guest.map(node, (0, 0), PAGE, true).unwrap();
        let snapshot = guest.save();
        mappings(&guest);
        drop((guest, server));
        change(&site);

        let (_server, mut guest) = clone_with(&site, &unopened, with_dax);
        assert_eq!(guest.open(node, READ_ONLY), Err(Errno::STALE));

        let (server, mut guest) = clone_with(&site, &snapshot, with_dax);
        let warnings = warnings(&server);
        assert!(warnings.starts_with("`file`") && warnings.contains(cause), "{warnings}");
        assert!(mappings(&guest).is_empty());
        assert_ne!(guest.lookup(ROOT, "file").map(|entry| entry.nodeid), Ok(node));
        let (_server, mut guest) = clone_with(&site, &guest.save(), with_dax);
        assert_eq!(guest.read(process.fh, 0, 64), Err(Errno::STALE));
        assert_eq!(guest.write(process.fh, 0, b"x"), Err(Errno::STALE));
        assert_eq!(guest.getattr(node).map(drop), Err(Errno::STALE));
        process.close(&mut guest);
        guest.release(process.fh);
        assert_eq!(guest.read(process.fh, 0, 64), Err(Errno::BADF));
    }
}

#[test]
fn another_directory_is_refused_as_the_root_and_taken_as_any_other_share() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let fh = guest.open_path("file", READ_ONLY);
    let snapshot = guest.save();
    let other = Site::new();
    let (server, mut guest) = connect(&other, |options| options.guest_root = true);
    assert!(!guest.send_state(&snapshot.state));
    assert!(error(&server).contains("root is not the directory"));
    let (_server, mut guest) = clone(&other, &snapshot);
    assert_eq!(guest.read(fh, 0, 64), Err(Errno::STALE));
    assert_eq!(guest.attr("file").size, 8);
}

#[test]
fn locks_are_taken_again() {
    let site = Site::new();
    let (server, mut guest) = site.serve();
    let reader = Process::open(&mut guest, 1, READ_ONLY);
    let writer = Process::open(&mut guest, 1, READ_WRITE);
    let other = Process::open(&mut guest, 2, READ_WRITE);
    set(&mut guest, reader.range(F_RDLCK, 0, 9)).unwrap();
    set(&mut guest, writer.range(F_WRLCK, 20, 29)).unwrap();
    set(&mut guest, other.flock(F_WRLCK)).unwrap();
    let snapshot = guest.save();
    drop((guest, server));

    let (_server, mut guest) = clone(&site, &snapshot);
    let host = host_file(&site);
    assert_eq!(fcntl_lock(&host, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    assert_eq!(flock(&host, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    assert_eq!(locks::test(&mut guest, other.range(F_WRLCK, 5, 15)), (F_RDLCK, 0, 9, 1));
    assert_eq!(locks::test(&mut guest, other.range(F_RDLCK, 0, 99)), (F_WRLCK, 20, 29, 1));
    writer.close(&mut guest);
    set(&mut guest, other.flock(F_UNLCK)).unwrap();
    assert_eq!(fcntl_lock(&host, FlockOperation::NonBlockingLockExclusive), Ok(()));
    assert_eq!(flock(&host, FlockOperation::NonBlockingLockExclusive), Ok(()));
}

#[test]
fn clones_share_a_read_lock_and_lose_a_file_whose_write_lock_another_has() {
    for lk_flags in [0, LK_FLOCK] {
        let site = Site::new();
        let (_server, mut original) = site.serve_with(with_dax);
        let process = Process::open(&mut original, 1, READ_WRITE);
        let node = original.node("file");
        original.map(node, (0, 0), PAGE, true).unwrap();
        let lock = |process: Process, kind| LkIn { lk_flags, ..process.range(kind, 0, 9) };
        set(&mut original, lock(process, F_RDLCK)).unwrap();
        let (server, mut guest) = clone_with(&site, &original.save(), with_dax);
        assert_eq!(guest.read(process.fh, 0, 64).unwrap(), b"contents");
        drop((guest, server));

        set(&mut original, lock(process, F_WRLCK)).unwrap();
        let (server, mut guest) = clone_with(&site, &original.save(), with_dax);
        assert!(warnings(&server).starts_with("`file` is locked"));
        assert_eq!(guest.write(process.fh, 0, b"x"), Err(Errno::STALE));
        assert_eq!(guest.map(node, (0, PAGE), PAGE, true), Err(Errno::STALE));
        assert_eq!(mappings(&guest)[0].0, (0, 0, PAGE, false));
        let anew = Process::open(&mut guest, 2, READ_WRITE);
        assert_eq!(set(&mut guest, lock(anew, F_WRLCK)), Err(Errno::AGAIN));
        set(&mut original, lock(process, F_UNLCK)).unwrap();
        assert_eq!(set(&mut guest, lock(anew, F_WRLCK)), Ok(()));
    }
}

#[test]
fn requests_that_wait_for_locks_wait_on_in_the_original_and_in_a_clone() {
    let site = Site::new();
    let (_server, mut original) = site.serve();
    let host = host_file(&site);
    flock(&host, FlockOperation::LockExclusive).unwrap();
    for head in [2, 4] {
        let process = Process::open(&mut original, head.into(), READ_ONLY);
        start_waiting(&mut original, head, process.flock(F_RDLCK));
    }
    assert_all_wait(&mut original);
    let (_server, mut child) = clone(&site, &original.save());
    let (_server, mut grandchild) = clone(&site, &child.save());
    let mut guests = [original, child];
    for guest in guests.iter_mut().chain([&mut grandchild]) {
        assert_all_wait(guest);
    }
    flock(&host, FlockOperation::Unlock).unwrap();
    for guest in guests.iter_mut().chain([&mut grandchild]) {
        let mut answers = [next_answer(guest), next_answer(guest)];
        answers.sort_unstable();
        assert_eq!(answers, [(2, 0), (4, 0)]);
    }
}

#[test]
fn a_wait_that_was_interrupted_just_before_the_save_ends_in_the_clone() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let host = host_file(&site);
    flock(&host, FlockOperation::LockExclusive).unwrap();
    let process = Process::open(&mut guest, 1, READ_ONLY);
    start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    assert_all_wait(&mut guest);
    guest.frontend.get_vring_base(1).unwrap();
    guest.queue = 0;
    assert_eq!(guest.send(&guest.message(Opcode::Interrupt as u32, 0, &[7u64.as_slice()])), 0);
    let (_server, mut guest) = clone(&site, &guest.save());
    assert_eq!(next_answer(&mut guest), (2, libc::EINTR));
}

/// Starts `N` servers in one mount namespace, in which the share's `mount` is a new file system of
/// that `kind` with a directory `dir`. The servers end when their connections close.
fn serve_with_mount<const N: usize>(site: &Site, kind: &str) -> (Child, [UnixStream; N]) {
    const SCRIPT: &str = r#"mkdir -p mount && mount -t "$1" none mount && mkdir mount/dir || exit
        shift; for socket; do "$0" --socket "$socket" --dir "$PWD" & done; wait"#;
    let sockets: [_; N] = std::array::from_fn(|n| site.outside().join(format!("socket{n}")));
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", SCRIPT, PROGRAM, kind]).args(&sockets);
    let servers = command.current_dir(site.share()).stderr(Stdio::piped()).spawn().unwrap();
    let streams =
        sockets.each_ref().map(|it| eventually("it listens", || UnixStream::connect(it).ok()));
    eventually("they have accepted", || sockets.iter().all(|it| !it.exists()).then_some(()));
    (servers, streams)
}

#[test]
fn a_mount_that_has_got_another_device_number_keeps_its_nodes_and_inode_numbers() {
    let site = Site::new();
    // Each tmpfs numbers its inodes from 1, and no two at a time have one device number.
    let (first, [stream]) = serve_with_mount(&site, "tmpfs");
    let mut original = Guest::new(stream);
    let node = original.node("mount/dir");
    let inode = original.getattr(node).unwrap().ino;
    let (second, [stream]) = serve_with_mount(&site, "tmpfs");
    let mut guest = Guest::connect(stream);
    guest.restore(&original.save());
    assert_eq!(guest.getattr(node).unwrap().ino, inode);
    assert_eq!(guest.node("mount/dir"), node);
    assert_eq!(guest.lookup(ROOT, "mount").unwrap().attr.flags, ATTR_SUBMOUNT);
    drop((original, guest));
    assert_eq!([first, second].map(|servers| end(servers).1), ["", ""]);
}

#[test]
fn without_times_of_birth_only_an_unchanged_file_stays_open() {
    let site = Site::new();
    let (servers, [first, second]) = serve_with_mount(&site, "ramfs");
    let mut original = Guest::new(first);
    let dir = original.node("mount/dir");
    let [unchanged, changed] = ["a", "b"].map(|name| original.create(dir, name).unwrap().1);
    let snapshot = original.save();
    original.write(changed, 0, b"x").unwrap();
    let mut guest = Guest::connect(second);
    guest.restore(&snapshot);
    assert_eq!(guest.write(unchanged, 0, b"x"), Ok(1));
    assert_eq!(guest.write(changed, 0, b"x"), Err(Errno::STALE));
    drop((original, guest));
    assert!(end(servers).1.contains("`mount/dir/b` has been"));
}

#[test]
fn the_window_gets_the_mappings_that_it_had() {
    let site = Site::new();
    let (_server, mut guest) = site.serve_with(with_dax);
    let file = guest.node("file");
    let (deleted, fh) = guest.create(ROOT, "deleted").unwrap();
    guest.write(fh, 0, b"deleted!").unwrap();
    guest.map(file, (0, 0), 4 * PAGE, false).unwrap();
    guest.map(file, (4 * PAGE, 4 * PAGE), 4 * PAGE, false).unwrap();
    guest.map(deleted, (0, PAGE), PAGE, true).unwrap();
    guest.unmap(6 * PAGE, PAGE).unwrap();
    guest.unlink(ROOT, "deleted").unwrap();

    let (_server, mut guest) = clone_with(&site, &guest.save(), with_dax);
    let (_server, mut guest) = clone_with(&site, &guest.save(), with_dax);
    let (places, files): (Vec<_>, Vec<_>) = mappings(&guest).into_iter().unzip();
    let expected = [(0, 0, 1, false), (1, 0, 1, true), (2, 2, 4, false), (7, 7, 1, false)];
    assert_eq!(
        places,
        expected.map(|(to, from, len, it)| (to * PAGE, from * PAGE, len * PAGE, it))
    );
    assert_eq!(files[2].metadata().unwrap().ino(), fs::metadata(site.path("file")).unwrap().ino());
    files[1].write_all_at(b"D", 0).unwrap();
    assert_eq!(guest.read(fh, 0, 64).unwrap(), b"Deleted!");
}

#[test]
fn the_log_has_the_pages_of_replies_also_of_one_that_comes_after_a_pause() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let process = Process::open(&mut guest, 1, READ_ONLY);
    let host = host_file(&site);
    flock(&host, FlockOperation::LockExclusive).unwrap();
    start_waiting(&mut guest, 2, process.flock(F_RDLCK));
    assert_all_wait(&mut guest);
    let log = tempfile::tempfile().unwrap();
    let mmap_size = RAM / PAGE / 8;
    log.set_len(mmap_size).unwrap();
    let region =
        VhostUserDirtyLogRegion { mmap_size, mmap_offset: 0, mmap_handle: log.as_raw_fd() };
    guest.frontend.set_log_base(0, Some(region)).unwrap();
    // The rings lie below the requests.
    let take_marks = |guest: &mut Guest| {
        let positions = guest.pause();
        let mut bitmap = vec![0; mmap_size as usize];
        log.read_exact_at(&mut bitmap, 0).unwrap();
        log.write_all_at(&vec![0; bitmap.len()], 0).unwrap();
        guest.resume(&positions);
        let is_marked = |page: &u64| bitmap[*page as usize / 8] >> (page % 8) & 1 == 1;
        (REQUEST / PAGE..RAM / PAGE).filter(is_marked).map(|page| page * PAGE).collect::<Vec<_>>()
    };

    let read = ReadIn { fh: process.fh, size: 8, ..Default::default() };
    let message = guest.message(Opcode::Read as u32, 0, &[read.as_slice()]);
    guest.store(REQUEST, &message);
    guest.exchange(&[Buffer::Readable(REQUEST, message.len()), Buffer::Writable(SEAM - 20, 24)]);
    assert_eq!(take_marks(&mut guest), [locks::WAITING, SEAM - PAGE, SEAM]);
    flock(&host, FlockOperation::Unlock).unwrap();
    assert_eq!(next_answer(&mut guest), (2, 0));
    assert_eq!(take_marks(&mut guest), [locks::WAITING]);
    assert!(take_marks(&mut guest).is_empty());
}

#[test]
fn a_save_that_fails_leaves_the_session_as_it_was() {
    let site = Site::new();
    let (server, mut guest) = site.serve();
    let (_, fh) = create_temporary(&mut guest, ROOT);
    guest.write(fh, 0, &[7; 1 << 20]).unwrap();
    assert!(guest.start_save().is_err(), "the queues run");

    let positions = guest.pause();
    guest.start_save().unwrap().read_exact(&mut [0; 100]).unwrap();
    assert!(guest.frontend.check_device_state().is_err());
    assert!(error(&server).contains("Broken pipe"));
    guest.resume(&positions);
    assert_eq!(guest.read(fh, 5, 1).unwrap(), [7]);
    let (_server, mut guest) = clone(&site, &guest.save());
    assert_eq!(guest.read(fh, (1 << 20) - 1, 2).unwrap(), [7]);
}

#[test]
fn a_state_that_is_cut_flipped_or_of_a_later_version_is_refused() {
    let site = Site::new();
    let (server, mut guest) = site.serve();
    let (_, fh) = create_temporary(&mut guest, ROOT);
    guest.write(fh, 0, b"data").unwrap();
    let process = Process::open(&mut guest, 1, READ_WRITE);
    set(&mut guest, process.flock(F_WRLCK)).unwrap();
    let state = guest.save().state;
    drop((guest, server));

    let (server, mut guest) = connect(&site, |_| ());
    for at in 0..state.len() {
        assert!(!guest.send_state(&state[..at]));
        assert!(error(&server).ends_with("it ends too early"), "{}", error(&server));
        let mut flipped = state.clone();
        flipped[at] ^= 1;
        assert!(!guest.send_state(&flipped), "byte {at}");
    }
    assert!(!guest.send_state(&[&state[..], &[0]].concat()));
    assert_eq!(flock(host_file(&site), FlockOperation::NonBlockingLockExclusive), Ok(()));
    let mut later = state.clone();
    later[8] = 2;
    assert!(!guest.send_state(&later));
    assert!(error(&server).contains("has version 2"));
    assert!(guest.send_state(&state));
}

/// Replaces `old` in every record, and makes the checksums right again.
fn forge(state: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut state = state.to_vec();
    while let Some(at) = state.windows(old.len()).position(|bytes| bytes == old) {
        state[at..][..old.len()].copy_from_slice(new);
    }
    let mut checksum = crc32fast::Hasher::new();
    let mut rest = &mut state[12..];
    while !rest.is_empty() {
        let len = parse::<u32>(rest) as usize;
        checksum.update(&rest[4..][..len]);
        rest[4 + len..][..4].copy_from_slice(&checksum.clone().finalize().to_le_bytes());
        rest = &mut rest[len + 8..];
    }
    state
}

#[test]
fn a_forged_state_gets_no_more_than_a_guest_would() {
    let site = Site::new();
    fs::hard_link(site.outside().join("secret"), site.path("123456789")).unwrap();
    let privileged = |options: &mut Options| options.privileged = Some(String::new());
    let (_server, mut guest) = site.serve_with(privileged);
    let secret = guest.node("123456789");
    let unopened = guest.save();
    guest.open(secret, READ_WRITE).unwrap();
    // The server then knows the file's path, but no node has a name for it.
    guest.forget(secret, 1);
    let file = guest.node("file");
    let (node, _) = create_temporary(&mut guest, ROOT);
    guest.chmod(node, 0o6755).unwrap();
    let snapshot = guest.save();

    for state in [&unopened.state, &snapshot.state] {
        let (server, mut guest) = connect(&site, |_| ());
        assert!(!guest.send_state(&forge(state, b"123456789", b"../secret")));
        assert!(error(&server).contains("a name that no file can have"));
    }
    let (server, mut guest) = connect(&site, |options| options.read_only = true);
    assert!(!guest.send_state(&snapshot.state));
    assert!(error(&server).contains("Read-only"));

    let (_server, mut guest) = clone(&site, &snapshot);
    guest.link(node, ROOT, "program").unwrap();
    guest.chmod(file, 0o4755).unwrap();
    for name in ["program", "file"] {
        assert_eq!(fs::metadata(site.path(name)).unwrap().permissions().mode() & 0o7777, 0o755);
    }
    let (_server, mut guest) = clone_with(&site, &snapshot, privileged);
    guest.chmod(file, 0o4755).unwrap();
    assert_eq!(fs::metadata(site.path("file")).unwrap().permissions().mode() & 0o7777, 0o4755);
}

#[test]
fn a_guest_that_may_ask_learns_when_a_file_was_made() {
    let site = Site::new();
    let ask = |guest: &mut Guest| {
        let node = guest.node("file");
        let written = guest.send(&guest.message(STATX, node, &[&[0; 24]]));
        guest.reply(written)
    };
    assert_eq!(ask(&mut site.serve().1), Err(Errno::NOSYS));
    let (_server, mut guest) = site.serve_with(|options| options.birth_times = true);
    let reply = ask(&mut guest).unwrap();
    assert_eq!(reply.len(), 32 + size_of::<libc::statx>());
    // SAFETY: a `fuse_statx` has the layout of a `statx`, in which any bits are valid.
    let stat = unsafe { reply[32..].as_ptr().cast::<libc::statx>().read_unaligned() };
    let host = fs::metadata(site.path("file")).unwrap();
    let birth = host.created().unwrap().duration_since(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(stat.stx_mask, libc::STATX_BASIC_STATS | libc::STATX_BTIME);
    assert_eq!(stat.stx_btime.tv_sec.cast_unsigned(), birth.as_secs());
    assert_eq!(stat.stx_btime.tv_nsec, birth.subsec_nanos());
    assert_eq!((stat.stx_ino, stat.stx_size, stat.stx_nlink), (host.ino(), 8, 1));
    assert_eq!((u32::from(stat.stx_mode), stat.stx_mtime.tv_sec), (host.mode(), host.mtime()));
}
