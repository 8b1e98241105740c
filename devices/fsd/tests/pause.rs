//! The VMM's virtio-fs device across a suspension, with this server and with both stock virtiofsd.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use tempfile::TempDir;
use turnstile_devices::fault;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via, wait_until};
use turnstile_devices::virtio::fs::{Connection, Dax, Fs, FsOptions};
use turnstile_fsd::{Options, Server};
use turnstile_sys::ChildGuard;
use turnstile_sys::threads::Threads;
use vm_memory::{Bytes, GuestAddress};

// The opcodes and layouts are those of linux/fuse.h.
const LOOKUP: u32 = 1;
const OPEN: u32 = 14;
const READ: u32 = 15;
const INIT: u32 = 26;
const SETUP_MAPPING: u32 = 48;
const IN_HEADER_LEN: u32 = 40;
const OUT_HEADER_LEN: u32 = 16;
const ROOT: u64 = 1;

const REQUEST: u64 = 0x10_0000;
const REPLY: u64 = 0x20_0000;
const CONTENTS: &[u8; 8] = b"contents";

#[used]
#[unsafe(link_section = ".init_array")]
static SERVE_IF_CHILD: extern "C" fn() = {
    extern "C" fn entry() {
        turnstile_fsd::serve_if_child();
    }
    entry
};

/// A guest that has the share's one file open.
struct Client {
    guest: Guest,
    queue: DriverQueue,
    node: u64,
    file: u64,
}

impl Client {
    fn new(socket: UnixStream, dax: bool) -> Self {
        let connection = Connection::new(socket, 1..=1, dax).unwrap();
        let guest = Guest::with_shared_memory(
            |memory, window| {
                let dax = if dax { Some(Dax::new(Arc::clone(window), None)) } else { None };
                let on_failure = Box::new(|what: &str| eprintln!("the server {what}"));
                let options = FsOptions {
                    name: "fs".into(),
                    tag: "tag".into(),
                    dax,
                    trusts_dirty_log: true,
                    on_failure,
                };
                Fs::new(connection, memory.clone(), options, &Threads::default()).unwrap()
            },
            Via::Mmio,
        );
        let [_, queue] = guest.start();
        let mut client = Self { guest, queue, node: ROOT, file: 0 };
        client.ask(INIT, &[7, 31, 0, 0].map(u32::to_le_bytes).concat(), 64);
        client.node = u64::from_le_bytes(client.ask(LOOKUP, b"file\0", 128));
        client.file = u64::from_le_bytes(client.ask(OPEN, &[0; 8], 16));
        client
    }

    fn submit(&mut self, opcode: u32, body: &[u8], reply_len: u32) {
        let body_len = u32::try_from(body.len()).unwrap();
        let len_and_opcode = u64::from(IN_HEADER_LEN + body_len) | u64::from(opcode) << 32;
        let header = [len_and_opcode, 2, self.node, 0, 0].map(u64::to_le_bytes).concat();
        self.guest.memory.write_slice(&[&header, body].concat(), GuestAddress(REQUEST)).unwrap();
        self.queue.submit(&[
            Buffer::readable(GuestAddress(REQUEST), IN_HEADER_LEN),
            Buffer::readable(GuestAddress(REQUEST + u64::from(IN_HEADER_LEN)), body_len),
            Buffer::writable(GuestAddress(REPLY), OUT_HEADER_LEN),
            Buffer::writable(GuestAddress(REPLY + u64::from(OUT_HEADER_LEN)), reply_len),
        ]);
    }

    /// Waits for a reply, which must be a success, and returns the start of its body.
    fn reply(&mut self) -> [u8; 8] {
        self.queue.wait();
        assert_eq!(self.guest.memory.read_obj::<i32>(GuestAddress(REPLY + 4)).unwrap(), 0);
        self.guest.memory.read_obj(GuestAddress(REPLY + u64::from(OUT_HEADER_LEN))).unwrap()
    }

    fn ask(&mut self, opcode: u32, body: &[u8], reply_len: u32) -> [u8; 8] {
        self.submit(opcode, body, reply_len);
        self.reply()
    }

    fn submit_read(&mut self) {
        self.submit(READ, &[self.file, 0, 8, 0, 0].map(u64::to_le_bytes).concat(), 8);
    }

    fn assert_reads_survive_suspensions(&mut self) {
        for round in 0..10 {
            for _ in 0..30 {
                self.submit_read();
            }
            self.guest.handle.suspend().unwrap();
            self.guest.hypervisor.take_interrupts(Guest::LINE);
            let answered = std::iter::from_fn(|| self.queue.poll()).count();
            self.queue.want_interrupt(true);
            self.submit_read();
            if round % 5 == 0 {
                self.guest.assert_untouched(|| {});
            }
            self.guest.handle.resume().unwrap();
            wait_until(|| self.guest.hypervisor.take_interrupts(Guest::LINE) > 0);
            for _ in answered..31 {
                assert_eq!(&self.reply(), CONTENTS);
            }
        }
        self.guest.handle.suspend().unwrap();
        assert_eq!(self.queue.poll(), None, "a request was answered twice");
        assert!(!self.guest.needs_reset());
    }
}

fn new_share() -> TempDir {
    let share = TempDir::new().unwrap();
    fs::write(share.path().join("file"), CONTENTS).unwrap();
    share
}

fn check_stock(program: &Path) {
    assert!(program.is_file(), "{} is missing; scripts/test installs it", program.display());
    let share = new_share();
    let sockets = TempDir::new().unwrap();
    let path = sockets.path().join("fs");
    let mut command = Command::new(program);
    if !rustix::process::geteuid().is_root() {
        command = Command::new("unshare");
        command.arg("--map-root-user").arg(program);
    }
    let source = format!("source={},sandbox=chroot", share.path().display());
    command.args(["--fd=0", "--rlimit-nofile=0", "-o", &source]);
    command.stdin(OwnedFd::from(UnixListener::bind(&path).unwrap())).stderr(Stdio::null());
    let _server = ChildGuard::spawn(command, &[]).unwrap();
    Client::new(UnixStream::connect(path).unwrap(), false).assert_reads_survive_suspensions();
}

#[test]
fn this_server_keeps_requests_open_files_and_dax_mappings() {
    let share = new_share();
    let mut options = Options::new(share.path());
    options.dax = true;
    options.dax_window = 4 << 20;
    let (_server, socket) = Server::spawn(&options).unwrap();
    let mut client = Client::new(socket, true);
    let readable = 2;
    client.ask(
        SETUP_MAPPING,
        &[client.file, 0, 2 << 20, readable, 0].map(u64::to_le_bytes).concat(),
        8,
    );
    client.assert_reads_survive_suspensions();
    let mut mapped = [0; 8];
    fault::copy_from(client.guest.window.host_start(), &mut mapped);
    assert_eq!(&mapped, CONTENTS);
}

#[test]
fn the_packaged_virtiofsd_keeps_requests_and_open_files() {
    check_stock(Path::new("/usr/lib/qemu/virtiofsd"));
}

#[test]
fn the_virtiofsd_crate_keeps_requests_and_open_files() {
    check_stock(&turnstile_initramfs::cache_dir().unwrap().join("virtiofsd/bin/virtiofsd"));
}
