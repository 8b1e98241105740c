//! Ordinary use.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::fs::Advice;
use rustix::io::Errno;
use turnstile_fsd::{Cache, Transfers};

use crate::guest::Buffer::{Readable, Writable};
use crate::guest::*;
use crate::site::Site;

fn pattern(len: u32) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_mebibyte_goes_each_way_in_one_request_on_any_queue() {
    let site = Site::new();
    let data = pattern(1 << 20);
    let (server, mut guest) = site.serve_with(|options| options.queues = 3);
    let (_, handle) = guest.create(ROOT, b"caf\xe9").unwrap();
    assert_eq!(guest.write(handle, 0, &data), Ok(1 << 20));
    assert!(fs::read(site.path(OsStr::from_bytes(b"caf\xe9"))).unwrap() == data);
    guest.queue = 3;
    assert!(guest.read(handle, 0, 1 << 20).unwrap() == data);
    assert_eq!(guest.read(handle, (1 << 20) - 3, 4096).unwrap(), data[data.len() - 3..]);
    assert_eq!(guest.read(handle, 1 << 30, 4096), Ok(vec![]));
    let Transfers { bytes_read, bytes_written, working_set_bytes, .. } = server.transfers();
    assert_eq!([bytes_read, bytes_written, working_set_bytes], [(1 << 20) + 3, 1 << 20, 1 << 20]);
}

#[test]
fn a_read_is_whole_when_the_host_has_cached_only_part_or_none() {
    let site = Site::new();
    let data = pattern(1 << 20);
    let (_server, mut guest) = site.serve();
    fs::write(site.path("file"), &data).unwrap();
    let file = File::open(site.path("file")).unwrap();
    let handle = guest.open_path("file", 0);
    file.sync_all().unwrap();
    for cached in [512 << 10, 0] {
        rustix::fs::fadvise(&file, cached, None, Advice::DontNeed).unwrap();
        assert!(guest.read(handle, 0, 1 << 20).unwrap() == data);
    }
}

#[test]
fn buffers_may_be_cut_anywhere_and_cross_regions() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let request = ReadIn { fh: guest.open_path("file", READ_ONLY), size: 8, ..Default::default() };
    let message = guest.message(Opcode::Read as u32, 0, &[request.as_slice()]);
    guest.store(REQUEST, &message);
    let written = guest.exchange(&[
        Readable(REQUEST, 3),
        Readable(u64::MAX, 0),
        Readable(REQUEST + 3, message.len() - 3),
        Writable(REPLY, 9),
        Writable(REPLY + 9, 9),
        Writable(SEAM - 2, 6),
    ]);
    assert_eq!(written, 24);
    assert_eq!([guest.load(REPLY + 16, 2), guest.load(SEAM - 2, 6)].concat(), b"contents");
}

#[test]
fn appends_go_to_the_hosts_end_unless_written_back_or_direct() {
    let cases =
        [(false, 0, "contents!"), (true, 0, "co!tents"), (false, libc::O_DIRECT, "co!tents")];
    for (writeback, direct, expected) in cases {
        let site = Site::new();
        let (_server, mut guest) = site.serve_with(|options| options.writeback = writeback);
        let flags = (libc::O_WRONLY | libc::O_APPEND | libc::O_SYNC | direct).cast_unsigned();
        let fh = guest.open_path("file", flags);
        guest.write_with(WriteIn { fh, offset: 2, flags, ..Default::default() }, b"!").unwrap();
        assert_eq!(site.text("file"), expected);
        assert_eq!(guest.read(fh, 0, 1).is_ok(), writeback);
    }
}

#[test]
fn modes_sizes_times_and_links_reach_the_host() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let file = guest.node("file");
    let dir = guest.mkdir(ROOT, "dir").unwrap();
    let new = SetattrIn { mode: 0o751, size: 3, mtime: 1000, mtimensec: 7, ..Default::default() };
    guest.setattr(file, SetattrValid::SIZE | SetattrValid::MTIME, new).unwrap();
    guest.setattr(file, SetattrValid::MODE, new).unwrap();
    assert_eq!(guest.link(file, dir, "hard"), Ok(file));
    let host = fs::metadata(site.path("dir/hard")).unwrap();
    assert_eq!((host.mode(), host.size(), host.nlink()), (0o100751, 3, 2));
    assert_eq!((host.mtime(), host.mtime_nsec()), (1000, 7));
    assert_eq!(guest.getattr(file).unwrap().ino, host.ino());
    let soft = guest.symlink(dir, "soft", "../file").unwrap();
    assert_eq!(guest.call(Opcode::Readlink, soft, &[]).unwrap(), b"../file");
    assert_eq!(site.text("dir/soft"), "con");
}

#[test]
fn a_write_by_a_user_clears_the_set_id_bits() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    fs::set_permissions(site.path("file"), Permissions::from_mode(0o6777)).unwrap();
    let fh = guest.open_path("file", READ_WRITE);
    guest
        .write_with(WriteIn { fh, fuse_flags: WRITE_KILL_PRIV, ..Default::default() }, b"x")
        .unwrap();
    assert_eq!(fs::metadata(site.path("file")).unwrap().mode(), 0o100777);
    assert_eq!(guest.lookup(ROOT, "file").unwrap().attr.mode, 0o100777);
}

#[test]
fn new_files_belong_to_their_maker() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    guest.user = (1234, 5678);
    let (theirs, _) = guest.create(ROOT, "theirs").unwrap();
    guest.user = (0, 0);
    let roots = guest.mkdir(ROOT, "roots").unwrap();
    let [theirs, roots] = [theirs, roots].map(|node| guest.getattr(node).unwrap());
    assert_eq!(((theirs.uid, theirs.gid), theirs.mode), ((1234, 5678), 0o100644));
    assert_eq!((roots.uid, roots.gid), (0, 0));
}

#[test]
fn extended_attributes_are_measured_fetched_and_removed() {
    let site = Site::new();
    let value = pattern(1000);
    let (_server, mut guest) = site.serve();
    let file = guest.node("file");
    guest.setxattr(file, "user.a", &value).unwrap();
    assert_eq!(parse::<GetxattrOut>(&guest.getxattr(file, "user.a", 0).unwrap()).size, 1000);
    assert_eq!(guest.getxattr(file, "user.a", 999), Err(Errno::RANGE));
    assert_eq!(guest.getxattr(file, "user.a", u32::MAX), Ok(value));
    let names = guest.call(Opcode::Listxattr, file, &[4096u64.as_slice()]).unwrap();
    assert!(names.split(|&byte| byte == 0).any(|name| name == b"user.a"));
    guest.call(Opcode::Removexattr, file, &[&c("user.a")]).unwrap();
    assert_eq!(guest.getxattr(file, "user.a", 0), Err(Errno::NODATA));
    assert_eq!(guest.getxattr(file, "system.posix_acl_access", 0), Err(Errno::NODATA));
}

#[test]
fn each_cache_mode_tells_the_guest_what_to_keep() {
    for (cache, seconds, caching) in [
        (Cache::Never, 0, OpenOptions::DIRECT_IO),
        (Cache::Auto, 0, OpenOptions::empty()),
        (Cache::Timed, 1, OpenOptions::empty()),
        (Cache::Always, 86400, OpenOptions::KEEP_CACHE),
    ] {
        let site = Site::new();
        let (_server, mut guest) = site.serve_with(|options| options.cache = cache);
        let entry = guest.lookup(ROOT, "file").unwrap();
        assert_eq!((entry.entry_valid, entry.attr_valid), (seconds, seconds));
        let opened = guest.call(Opcode::Open, entry.nodeid, &[&[0; 8]]).unwrap();
        assert_eq!(parse::<OpenOut>(&opened).open_flags, caching.bits());
        assert_eq!(guest.mount().flags2, 1 << 4, "uncached files can be mapped");
    }
}

#[test]
fn the_host_makes_temporary_files_and_copies_ranges() {
    const TMPFILE: u32 = 51;
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let flags = READ_WRITE | libc::O_TMPFILE.cast_unsigned();
    let request = CreateIn { flags, mode: 0o100666, umask: 0o027, fuse_flags: 0 };
    let message = guest.message(TMPFILE, ROOT, &[request.as_slice(), &c("/")]);
    let written = guest.send(&message);
    let reply = guest.reply(written).unwrap();
    let entry: EntryOut = parse(&reply);
    let fh_out = parse::<OpenOut>(&reply[size_of::<EntryOut>()..]).fh;
    assert_eq!((entry.attr.mode, entry.attr.nlink), (0o100640, 0));
    assert_eq!(site.share().read_dir().unwrap().count(), 1);

    let fh_in = guest.open_path("file", READ_ONLY);
    let copy = CopyFileRangeIn {
        fh_in,
        offset_in: 3,
        fh_out,
        offset_out: 1,
        len: u64::MAX,
        ..Default::default()
    };
    let copied = guest.call(Opcode::CopyFileRange, 0, &[copy.as_slice()]).unwrap();
    assert_eq!(parse::<WriteOut>(&copied).size, 5);
    assert_eq!(guest.link(entry.nodeid, ROOT, "named"), Ok(entry.nodeid));
    assert_eq!(site.text("named"), "\0tents");

    let (_server, mut guest) = site.serve_with(|options| options.read_only = true);
    let written = guest.send(&message);
    assert_eq!(guest.reply(written), Err(Errno::ROFS));
}

#[test]
fn stopping_a_queue_answers_the_slow_requests_that_it_took() {
    use vhost::VhostBackend;
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let request = FsyncIn { fh: guest.open_path("file", READ_WRITE), ..Default::default() };
    let message = guest.message(Opcode::Fsync as u32, 0, &[request.as_slice()]);
    guest.store(REQUEST, &message);
    for head in (0..100).step_by(2) {
        guest.rings[1].offer(head, &[Readable(REQUEST, message.len()), Writable(REPLY, 16)]);
    }
    assert_eq!(guest.rings[1].next_used().1, 16);
    // `Guest::new` sent one request, and opening took two.
    for _ in 4..guest.frontend.get_vring_base(1).unwrap() {
        assert!(guest.rings[1].has_used());
        assert_eq!(guest.rings[1].next_used().1, 16);
    }
    assert!(!guest.rings[1].has_used());
    assert_eq!(guest.reply(16), Ok(vec![]));
}

#[test]
fn a_file_that_is_forgotten_and_read_again_counts_once_in_the_working_set() {
    let site = Site::new();
    fs::write(site.path("file"), pattern(1 << 20)).unwrap();
    let (server, mut guest) = site.serve();
    for _ in 0..3 {
        let node = guest.node("file");
        let handle = guest.open(node, READ_ONLY).unwrap();
        guest.read(handle, 0, 1 << 20).unwrap();
        guest.release(handle);
        guest.forget(node, 1);
    }
    assert_eq!(server.transfers().working_set_bytes, 1 << 20);
}
