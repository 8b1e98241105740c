//! The VMM's virtio-fs device across a suspension, with this server and with both stock virtiofsd.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use tempfile::TempDir;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via, wait_until};
use turnstile_devices::virtio::fs::{Connection, Dax, Fs, FsOptions};
use turnstile_devices::window::Window;
use turnstile_devices::{GuestRam, fault};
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

/// Requests from private memory reach the server through a relay.
#[derive(Clone, Copy)]
enum Memory {
    Shared,
    Private,
}

/// A guest that has the share's one file open.
struct Client {
    guest: Guest,
    queue: DriverQueue,
    node: u64,
    file: u64,
}

impl Client {
    fn new(socket: UnixStream, dax: bool, memory: Memory) -> Self {
        let connection = Connection::new(socket, 1..=1, dax).unwrap();
        let new_device = |memory: &GuestRam, window: &Arc<Window>| {
            let options = FsOptions {
                name: "fs".into(),
                tag: "tag".into(),
                dax: if dax { Some(Dax::new(Arc::clone(window), None)) } else { None },
                trusts_dirty_log: true,
                polls: true,
                on_failure: Box::new(|what: &str| eprintln!("the server {what}")),
            };
            Fs::new(connection, memory.clone(), options, &Threads::default()).unwrap()
        };
        let guest = match memory {
            Memory::Shared => Guest::with_shared_memory(new_device, Via::Mmio),
            Memory::Private => Guest::with_private_memory(new_device, Via::Mmio),
        };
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
    Client::new(UnixStream::connect(path).unwrap(), false, Memory::Shared)
        .assert_reads_survive_suspensions();
}

fn serve(share: &TempDir, memory: Memory) -> (Server, Client) {
    let mut options = Options::new(share.path());
    options.dax = true;
    options.dax_window = 4 << 20;
    let (server, socket) = Server::spawn(&options).unwrap();
    (server, Client::new(socket, true, memory))
}

#[test]
fn this_server_keeps_requests_open_files_and_dax_mappings() {
    check_bundled(Memory::Shared);
}

#[test]
fn a_relay_keeps_requests_open_files_and_dax_mappings() {
    check_bundled(Memory::Private);
}

#[test]
fn a_relay_carries_more_at_once_than_it_has_room_for_through_suspensions() {
    const MIB: u32 = 1 << 20;
    let share = new_share();
    let contents: Vec<u8> = (0..MIB / 4).flat_map(u32::to_le_bytes).collect();
    fs::write(share.path().join("file"), &contents).unwrap();
    let (_server, mut client) = serve(&share, Memory::Private);
    let read = [client.file, 0, MIB.into(), 0, 0].map(u64::to_le_bytes).concat();
    for suspensions in 0..5 {
        for _ in 0..40 {
            client.submit(READ, &read, MIB);
        }
        for _ in 0..suspensions {
            client.guest.handle.suspend().unwrap();
            client.guest.handle.resume().unwrap();
        }
        let mut heads = BTreeSet::new();
        for _ in 0..40 {
            let used = client.queue.wait();
            assert!(heads.insert(used.head) && used.len == OUT_HEADER_LEN + MIB, "{used:?}");
        }
        let mut data = vec![0; contents.len()];
        let address = GuestAddress(REPLY + u64::from(OUT_HEADER_LEN));
        client.guest.memory.read_slice(&mut data, address).unwrap();
        assert!(data == contents);
    }
}

#[test]
fn a_relay_answers_bad_buffers_and_works_after_a_broken_ring_is_reset() {
    let share = new_share();
    let (_server, mut client) = serve(&share, Memory::Private);
    client.submit_read();
    client.reply();
    let request = Buffer::readable(GuestAddress(REQUEST), IN_HEADER_LEN + 40);
    let header = Buffer::writable(GuestAddress(REPLY), OUT_HEADER_LEN);

    client.queue.submit(&[request, header, Buffer::writable(GuestAddress(Guest::WINDOW), 8)]);
    assert_eq!(client.queue.wait().len, OUT_HEADER_LEN);
    let error: i32 = client.guest.memory.read_obj(GuestAddress(REPLY + 4)).unwrap();
    assert_eq!(error, -libc::EFAULT);
    let outside = Buffer::writable(GuestAddress(1 << 40), 8);
    for chain in [[request, header, outside], [header, request, header]] {
        client.queue.submit(&chain);
        assert_eq!(client.queue.wait().len, 0);
    }
    let most_of_the_ram = Buffer::writable(GuestAddress(REPLY), Guest::MEMORY_BYTES / 2);
    client.queue.submit(&[request, most_of_the_ram, most_of_the_ram]);
    assert_eq!(client.queue.wait().len, OUT_HEADER_LEN + 8);

    client.queue.offer(DriverQueue::SIZE);
    wait_until(|| client.guest.needs_reset());
    client.guest.reset();
    [_, client.queue] = client.guest.start();
    client.submit_read();
    assert_eq!(&client.reply(), CONTENTS);
}

fn check_bundled(memory: Memory) {
    let share = new_share();
    let (_server, mut client) = serve(&share, memory);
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
