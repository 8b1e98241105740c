//! A vhost-user disk, served by `qemu-storage-daemon`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use tempfile::TempDir;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via, wait_until};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::vhost_user_block::{
    ConnectOptions, Connection, POLICY, Status, VhostUserBlock,
};
use turnstile_lab::{Process, Signal, eventually};
use turnstile_sys::sandbox::{Policy, Role, filter_calls};
use turnstile_sys::threads::Threads;
use vm_memory::Bytes;

use crate::rig::{DATA, FLUSH, HEADER, IOERR, OK, READ, SECTORS, STATUS, WRITE, header, original};

const F_RO: u32 = 5;
const F_FLUSH: u32 = 9;
const F_CONFIG_WCE: u32 = 11;
const F_MQ: u32 = 12;

const GET_FEATURES: u32 = 1;
const GET_VRING_BASE: u32 = 11;
const GET_PROTOCOL_FEATURES: u32 = 15;
const GET_CONFIG: u32 = 24;

const FILE: &str = "driver=file,filename=image";
/// Holds each request for a while, so that a pause finds some in flight.
const SLOW: &str = "driver=null-co,size=1048576,latency-ns=100000000";

struct Daemon {
    process: Process,
    dir: TempDir,
}

impl Daemon {
    fn start(blockdev: &str, export: &str) -> Self {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("image"), original()).unwrap();
        let socket = "addr.type=unix,addr.path=socket";
        let process = Process::spawn(
            Command::new("qemu-storage-daemon")
                .current_dir(&dir)
                .args(["--blockdev", &format!("node-name=disk,{blockdev}")])
                .arg("--export")
                .arg(format!("vhost-user-blk,id=disk,node-name=disk,{socket},{export}")),
        );
        Self { process, dir }
    }

    fn connect(&self) -> UnixStream {
        eventually("the daemon listens", || {
            UnixStream::connect(self.dir.path().join("socket")).ok()
        })
    }
}

fn reply(request: u32, body: &[u8]) -> Vec<u8> {
    let header = [request, 0b101, body.len().try_into().unwrap()].map(u32::to_le_bytes);
    [header.as_flattened(), body].concat()
}

/// A server whose disk is larger each time that it is asked. QEMU 7.2 keeps giving the size that
/// its export started with.
fn serve_growing_disk(mut socket: UnixStream) {
    let mut sectors = 0;
    let mut header = [[0; 4]; 3];
    while socket.read_exact(header.as_flattened_mut()).is_ok() {
        let [request, _, len] = header.map(u32::from_le_bytes);
        let mut body = vec![0; len as usize];
        socket.read_exact(&mut body).unwrap();
        match request {
            // VERSION_1 and PROTOCOL_FEATURES, and then CONFIG.
            GET_FEATURES => body = (1_u64 << 32 | 1 << 30).to_le_bytes().into(),
            GET_PROTOCOL_FEATURES => body = (1_u64 << 9).to_le_bytes().into(),
            GET_CONFIG => {
                sectors += SECTORS;
                body[12..].fill(0xff);
                body[12..20].copy_from_slice(&sectors.to_le_bytes());
            }
            GET_VRING_BASE => {}
            _ => continue,
        }
        socket.write_all(&reply(request, &body)).unwrap();
    }
}

fn plug(connection: Connection, via: Via) -> (Guest, Arc<Mutex<Status>>) {
    let guest = Guest::with_shared_memory(
        |ram, _| {
            VhostUserBlock::new("disk".into(), connection, ram.clone(), &Threads::default())
                .unwrap()
        },
        via,
    );
    let status = guest.handle.update(|disk: &mut VhostUserBlock| disk.status()).unwrap();
    (guest, status)
}

fn submit(guest: &Guest, queue: &mut DriverQueue, kind: u32, data: &[Buffer]) {
    guest.memory.write_slice(&header(kind, 1), HEADER).unwrap();
    guest.memory.write_obj(0xff_u8, STATUS).unwrap();
    queue.submit(&[&[Buffer::readable(HEADER, 16)], data, &[Buffer::writable(STATUS, 1)]].concat());
}

/// Sends a request for sector 1, and returns its status.
fn request(guest: &Guest, queue: &mut DriverQueue, kind: u32, data: &[Buffer]) -> u8 {
    submit(guest, queue, kind, data);
    eventually("the daemon answers", || queue.poll());
    guest.memory.read_obj(STATUS).unwrap()
}

#[test]
fn every_queue_reads_writes_and_flushes_also_after_a_reset() {
    for via in [Via::Mmio, Via::Pci] {
        let daemon = Daemon::start(FILE, "writable=on,num-queues=4");
        let options = ConnectOptions { max_queues: 2, ..Default::default() };
        let (guest, _) = plug(Connection::new(daemon.connect(), options).unwrap(), via);
        let offered = [F_RO, F_FLUSH, F_CONFIG_WCE, F_MQ].map(|bit| guest.offered().has(bit));
        assert_eq!(offered, [false, true, false, true]);
        assert_eq!((guest.config(0), guest.config(34)), (SECTORS.to_le_bytes(), [2, 0]));
        for byte in [7, 8] {
            let [mut first, mut second] = guest.start();
            guest.memory.write_slice(&[byte; 512], DATA).unwrap();
            assert_eq!(request(&guest, &mut first, WRITE, &[Buffer::readable(DATA, 512)]), OK);
            assert_eq!(request(&guest, &mut first, FLUSH, &[]), OK);
            assert_eq!(request(&guest, &mut second, READ, &[Buffer::writable(DATA, 1024)]), OK);
            let mut read = [0; 1024];
            guest.memory.read_slice(&mut read, DATA).unwrap();
            assert_eq!(read[..], [&[byte; 512], &original()[1024..1536]].concat());
            assert_eq!(fs::read(daemon.dir.path().join("image")).unwrap()[512..1536], read);
        }
        assert!(guest.memory.has_unlogged_writer());
    }
}

#[test]
fn a_read_only_export_is_a_read_only_disk() {
    let daemon = Daemon::start(FILE, "writable=off");
    let options = ConnectOptions { max_queues: 8, flush: false, ..Default::default() };
    let connection = Connection::new(daemon.connect(), options).unwrap();
    assert!(connection.is_read_only());
    let (guest, _) = plug(connection, Via::Pci);
    assert_eq!([F_RO, F_FLUSH, F_MQ].map(|bit| guest.offered().has(bit)), [true, false, false]);
    let [mut queue] = guest.start();
    assert_eq!(request(&guest, &mut queue, WRITE, &[Buffer::readable(DATA, 512)]), IOERR);
}

#[test]
fn a_pause_waits_for_the_requests_in_flight_and_keeps_later_ones() {
    let daemon = Daemon::start(SLOW, "writable=on");
    let connection = Connection::new(daemon.connect(), Default::default()).unwrap();
    let (guest, status) = plug(connection, Via::Mmio);
    let [mut queue] = guest.start();
    for _ in 0..2 {
        queue.want_interrupt(true);
        guest.hypervisor.take_interrupts(Guest::LINE);
        submit(&guest, &mut queue, READ, &[Buffer::writable(DATA, 512)]);
        guest.handle.suspend().unwrap();
        assert!(queue.poll().is_some() && guest.hypervisor.take_interrupts(Guest::LINE) > 0);
        guest.handle.update(|disk: &mut VhostUserBlock| disk.save()).unwrap().unwrap_err();

        submit(&guest, &mut queue, READ, &[Buffer::writable(DATA, 512)]);
        guest.assert_untouched(|| {});
        guest.handle.resume().unwrap();
        eventually("the daemon answers", || queue.poll());
    }
    assert!(!guest.needs_reset() && !status.lock().unwrap().is_disconnected);
}

#[test]
fn a_sandboxed_thread_shakes_hands_and_tells_the_driver_of_a_new_size() {
    fn as_plug<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        let confined = || {
            let policy = Policy { devices: vec![&POLICY], has_windows: false };
            filter_calls(Role::Plug, &policy).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(confined).join().unwrap())
    }

    let (socket, theirs) = UnixStream::pair().unwrap();
    thread::spawn(|| serve_growing_disk(theirs));
    let (guest, _) =
        plug(as_plug(|| Connection::new(socket, Default::default())).unwrap(), Via::Mmio);
    let [_] = guest.start();
    assert_eq!((guest.config(0), guest.config(12)), (SECTORS.to_le_bytes(), [254, 0, 0, 0]));
    guest.hypervisor.take_interrupts(Guest::LINE);
    let handle = &guest.handle;
    as_plug(|| handle.update(VhostUserBlock::refresh_config)).unwrap().unwrap();
    assert!(guest.hypervisor.take_interrupts(Guest::LINE) > 0);
    assert_eq!(guest.config(0), (2 * SECTORS).to_le_bytes());
}

#[test]
fn a_server_that_dies_or_stalls_costs_the_disk_and_nothing_else() {
    for (signal, has_request) in [(Signal::KILL, true), (Signal::STOP, true), (Signal::STOP, false)]
    {
        let mut daemon = Daemon::start(SLOW, "writable=on");
        // On a busy host the daemon may miss the short timeout before it is meant to.
        let options = ConnectOptions { timeout: Duration::from_secs(2), ..Default::default() };
        let connection = eventually("the daemon shakes hands", || {
            Connection::new(daemon.connect(), options).ok()
        });
        let (guest, status) = plug(connection, Via::Pci);
        let [mut queue] = guest.start();
        daemon.process.signal(signal);
        if has_request {
            submit(&guest, &mut queue, FLUSH, &[]);
        }
        if signal == Signal::KILL {
            wait_until(|| guest.needs_reset());
        }
        guest.handle.suspend().unwrap();
        guest.handle.resume().unwrap();
        assert!(guest.needs_reset());
        wait_until(|| status.lock().unwrap().is_disconnected);
        guest.handle.update(VhostUserBlock::refresh_config).unwrap().unwrap_err();
        let [_] = guest.start();
        assert!(guest.needs_reset());
        if signal == Signal::STOP {
            daemon.process.signal(Signal::KILL);
        }
    }
}

#[test]
fn a_server_that_is_no_block_server_is_refused_with_the_reason() {
    let features = |bits: u64| reply(GET_FEATURES, &bits.to_le_bytes());
    for (answer, reason) in [
        (Vec::new(), "did not answer within 0.5 s"),
        (b"HTTP/1.1 400 Bad Request\r\n".to_vec(), "is not a working vhost-user server"),
        (features(0), "does not speak virtio 1"),
        (features(1 << 32), "VHOST_USER_PROTOCOL_F_CONFIG"),
    ] {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&answer).unwrap();
        let mut options = ConnectOptions::default();
        if answer.is_empty() {
            options.timeout = Duration::from_millis(500);
        }
        let error = Connection::new(ours, options).err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
        // The frontend has hung up, after two requests.
        assert_eq!(theirs.read(&mut [0; 100]).unwrap(), 24);
    }
}
