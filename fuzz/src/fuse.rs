//! A guest's requests to the bundled file server.

use std::os::unix::fs::symlink;
use std::{fs, thread};

use rustix::process::{Resource, Rlimit, setrlimit};
use turnstile_fsd::Options;
use turnstile_fsd::testing::Direct;

use crate::Input;

const LOOKUP: u32 = 1;
const OPEN: u32 = 14;
const OPENDIR: u32 = 27;
const READ_WRITE: u64 = 2;
const HEADER_BYTES: usize = 40;

const NAMES: [&str; 12] = [
    "file",
    "dir",
    "up",
    "new",
    "..",
    "../secret",
    "user.a",
    ".",
    "",
    "user.turnstile.stat",
    "security.capability",
    "system.posix_acl_access",
];

/// Unlike a disk's file system, a tmpfs holds even `fallocate` to this.
const LARGEST_FILE: Option<u64> = Some(16 << 20);

/// A series of FUSE requests, which must leave all outside the directory as it is.
pub fn fuse(bytes: &[u8]) {
    with_server(bytes, |mut server, input| {
        open_files(&mut server);
        talk(&mut server, input);
    });
}

/// Gives `work` a confined server, and checks that all outside the directory stays as it is.
pub(crate) fn with_server(bytes: &[u8], work: impl FnOnce(Direct, Input<'_>) + Send) {
    setrlimit(Resource::Fsize, Rlimit { current: LARGEST_FILE, maximum: LARGEST_FILE }).unwrap();
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let site = tempfile::tempdir_in("/dev/shm").unwrap();
    let [secret, share] = ["secret", "share"].map(|name| site.path().join(name));
    fs::create_dir_all(share.join("dir")).unwrap();
    for it in [&secret, &share.join("file")] {
        fs::write(it, "mine").unwrap();
    }
    symlink("../secret", share.join("up")).unwrap();
    let state =
        || secret.metadata().map(|it| (it.permissions(), it.modified().ok(), it.len())).unwrap();
    let before = state();

    let mut input = Input::new(bytes);
    let mut options = Options::new(share);
    (options.read_only, options.writeback) = (input.below(8) == 1, input.any());
    thread::scope(|scope| {
        // The scope alone would not wait for the thread's last frees, which then look like leaks.
        scope.spawn(|| work(Direct::confine_thread(&options).unwrap(), input)).join().unwrap();
    });
    assert_eq!((state(), site.path().read_dir().unwrap().count()), (before, 2));
}

/// Makes small numbers name nodes and open files.
pub(crate) fn open_files(server: &mut Direct) {
    let lookups = NAMES[..3].iter().map(|name| message(LOOKUP, 1, format!("{name}\0").as_bytes()));
    let opens = [message(OPEN, 2, &READ_WRITE.to_le_bytes()), message(OPENDIR, 1, &[0; 8])];
    for request in lookups.chain(opens) {
        server.ask(&request, u16::MAX).unwrap();
    }
}

pub(crate) fn talk(server: &mut Direct, mut input: Input<'_>) {
    while !input.is_spent() {
        let mut body = input.record(24);
        for _ in 0..input.below(3) {
            body.extend(input.one_of(&NAMES).bytes().chain([0]));
        }
        let mut request = message(input.below(56).into(), input.below(8).into(), &body);
        let mut room = u16::MAX;
        match input.below(16) {
            1 => request.truncate(input.any::<u8>().into()),
            2 => request[usize::from(input.below(40))] = input.any(),
            3 => room = input.any::<u8>().into(),
            _ => {}
        }
        let reply = server.ask(&request, room).unwrap();
        if let Some(len) = reply.first_chunk() {
            assert_eq!(u32::from_le_bytes(*len) as usize, reply.len());
        }
    }
}

pub(crate) fn message(opcode: u32, node: u64, body: &[u8]) -> Vec<u8> {
    let len_and_opcode = (HEADER_BYTES + body.len()) as u64 | u64::from(opcode) << 32;
    [[len_and_opcode, 1, node, 0, 0].map(u64::to_le_bytes).as_flattened(), body].concat()
}
