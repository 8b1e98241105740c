//! A guest with a vsock driver. Its layouts are written out from the specification.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use turnstile_devices::counters::QueueCounters;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via, eventually};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::vsock::{LocalListeners, Vsock, VsockOptions};
use turnstile_sys::threads::Threads;
use vm_memory::{Address, Bytes, GuestAddress};

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RST: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const RW: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

pub const GUEST_CID: u32 = 7;
pub const HEADER_LEN: u32 = 44;
pub const RX_AREA: GuestAddress = GuestAddress(0x10_0000);
pub const TX_AREA: GuestAddress = GuestAddress(0x80_0000);
const RX_BUFFERS: u64 = 64;

#[derive(Clone, Debug, Default)]
pub struct Packet {
    pub src_cid: u64,
    pub dst_cid: u64,
    pub src_port: u32,
    pub dst_port: u32,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
    pub data: Vec<u8>,
}

impl Packet {
    pub fn bytes(&self) -> Vec<u8> {
        let fields: [&[u8]; 5] = [
            &[self.src_cid, self.dst_cid].map(u64::to_le_bytes).concat(),
            &[self.src_port, self.dst_port, self.len].map(u32::to_le_bytes).concat(),
            &[self.kind, self.op].map(u16::to_le_bytes).concat(),
            &[self.flags, self.buf_alloc, self.fwd_cnt].map(u32::to_le_bytes).concat(),
            &self.data,
        ];
        fields.concat()
    }

    fn parse(mut bytes: &[u8]) -> Self {
        fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
            bytes.split_off(..N).unwrap().try_into().unwrap()
        }
        let bytes = &mut bytes;
        Self {
            src_cid: u64::from_le_bytes(take(bytes)),
            dst_cid: u64::from_le_bytes(take(bytes)),
            src_port: u32::from_le_bytes(take(bytes)),
            dst_port: u32::from_le_bytes(take(bytes)),
            len: u32::from_le_bytes(take(bytes)),
            kind: u16::from_le_bytes(take(bytes)),
            op: u16::from_le_bytes(take(bytes)),
            flags: u32::from_le_bytes(take(bytes)),
            buf_alloc: u32::from_le_bytes(take(bytes)),
            fwd_cnt: u32::from_le_bytes(take(bytes)),
            data: bytes.to_vec(),
        }
    }
}

/// The guest's end of a connection.
#[derive(Default)]
pub struct GuestSocket {
    pub port: u32,
    pub host_port: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
    /// All the data that has come.
    pub received: Vec<u8>,
    /// All the shutdown flags that have come.
    pub host_flags: u32,
    pub was_reset: bool,
    pub host_buf_alloc: u32,
    host_fwd_cnt: u32,
    sent: u32,
}

impl GuestSocket {
    pub fn new(port: u32, host_port: u32) -> Self {
        Self { port, host_port, buf_alloc: 256 << 10, ..Self::default() }
    }

    pub fn packet(&self, op: u16) -> Packet {
        Packet {
            src_cid: GUEST_CID.into(),
            dst_cid: 2,
            src_port: self.port,
            dst_port: self.host_port,
            kind: 1,
            op,
            buf_alloc: self.buf_alloc,
            fwd_cnt: self.fwd_cnt,
            ..Packet::default()
        }
    }

    pub fn data(&mut self, data: &[u8]) -> Packet {
        let len = data.len().try_into().unwrap();
        self.sent += len;
        Packet { len, data: data.to_vec(), ..self.packet(RW) }
    }

    pub fn shutdown(&self, flags: u32) -> Packet {
        Packet { flags, ..self.packet(SHUTDOWN) }
    }

    pub fn credit(&self) -> usize {
        (self.host_buf_alloc - (self.sent - self.host_fwd_cnt)) as usize
    }

    fn take(&mut self, packet: &Packet) {
        assert_eq!((packet.dst_port, packet.src_port), (self.port, self.host_port), "{packet:?}");
        match packet.op {
            RST => return self.was_reset = true,
            SHUTDOWN => self.host_flags |= packet.flags,
            RW => assert_eq!(self.host_flags & NO_SEND, 0, "data after the end"),
            _ => {}
        }
        self.received.extend(&packet.data);
        (self.host_buf_alloc, self.host_fwd_cnt) = (packet.buf_alloc, packet.fwd_cnt);
        assert!(self.received.len() <= (self.fwd_cnt + self.buf_alloc) as usize, "over credit");
    }
}

/// A device whose driver has not started.
pub struct Machine {
    pub guest: Guest,
    pub local_listeners: LocalListeners,
    pub counters: Vec<Arc<QueueCounters>>,
    pub threads: Threads,
    pub directory: TempDir,
}

impl Machine {
    pub fn new(via: Via) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let threads = Threads::default();
        let path = directory.path().join("v");
        let socket = Some((UnixListener::bind(&path).unwrap(), path));
        let options = VsockOptions { name: "vsock".into(), guest_cid: GUEST_CID, socket };
        let vsock = Vsock::new(options, &threads).unwrap();
        let local_listeners = vsock.local_listeners();
        let counters = vsock.queue_counters().to_vec();
        Self { guest: Guest::new(vsock, via), local_listeners, counters, threads, directory }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("v")
    }

    /// Connects to the device's socket and writes `words`.
    pub fn dial(&self, words: &str) -> UnixStream {
        let mut stream = with_timeouts(UnixStream::connect(self.path()).unwrap());
        stream.write_all(words.as_bytes()).unwrap();
        stream
    }

    pub fn listen(&self, port: u32) -> UnixListener {
        UnixListener::bind(self.directory.path().join(format!("v_{port}"))).unwrap()
    }

    /// Waits until the device's thread uses no more CPU time, which one that spins never does.
    #[track_caller]
    pub fn assert_comes_to_rest(&self) {
        let rests = |_| {
            let before = self.threads.times().unwrap();
            std::thread::sleep(Duration::from_millis(50));
            self.threads.times().unwrap() == before
        };
        assert!((0..1000).any(rests), "the device spins");
    }

    /// Starts the driver with receive buffers like those of Linux 6.12.
    pub fn start(self) -> Rig {
        self.start_with(&[4096])
    }

    /// Starts it with each receive buffer cut into descriptors of the lengths in `framing`.
    pub fn start_with(self, framing: &[u32]) -> Rig {
        let [rx, tx, events] = self.guest.start();
        let mut rig =
            Rig { machine: self, rx, tx, events, framing: framing.into(), posted: [].into() };
        if !framing.is_empty() {
            for slot in 0..RX_BUFFERS {
                rig.post(RX_AREA.unchecked_add(slot << 16));
            }
        }
        rig
    }
}

pub struct Rig {
    pub machine: Machine,
    pub rx: DriverQueue,
    pub tx: DriverQueue,
    pub events: DriverQueue,
    pub framing: Vec<u32>,
    posted: VecDeque<(u16, GuestAddress)>,
}

impl Rig {
    pub fn new() -> Self {
        Machine::new(Via::Pci).start()
    }

    pub fn post(&mut self, start: GuestAddress) {
        let buffers = cut(start, &self.framing, Buffer::writable);
        self.posted.push_back((self.rx.submit(&buffers), start));
    }

    /// Offers `packet` at `address`, in descriptors of the lengths in `framing` and one for the rest.
    pub fn offer(&mut self, packet: &Packet, address: GuestAddress, framing: &[u32]) {
        let bytes = packet.bytes();
        self.machine.guest.memory.write_slice(&bytes, address).unwrap();
        let rest = u32::try_from(bytes.len()).unwrap() - framing.iter().sum::<u32>();
        self.tx.submit(&cut(address, &[framing, &[rest]].concat(), Buffer::readable));
    }

    /// Returns once the device has dealt with `packet`.
    pub fn send(&mut self, packet: &Packet) {
        self.offer(packet, TX_AREA, &[HEADER_LEN]);
        self.tx.wait();
    }

    pub fn poll(&mut self) -> Option<Packet> {
        let used = self.rx.poll()?;
        let (head, address) = self.posted.pop_front().unwrap();
        let mut bytes = vec![0; used.len as usize];
        self.machine.guest.memory.read_slice(&mut bytes, address).unwrap();
        self.post(address);
        let packet = Packet::parse(&bytes);
        assert_eq!((used.head, used.len), (head, HEADER_LEN + packet.len));
        assert_eq!((packet.src_cid, packet.dst_cid, packet.kind), (2, GUEST_CID.into(), 1));
        Some(packet)
    }

    #[track_caller]
    pub fn next(&mut self) -> Packet {
        eventually(|| self.poll())
    }

    /// Takes the next packet, which must be for `link`, and returns its operation.
    #[track_caller]
    pub fn step(&mut self, link: &mut GuestSocket) -> u16 {
        let packet = self.next();
        link.take(&packet);
        packet.op
    }

    /// Takes packets until `done`, and gives credit for their data when the device asks.
    #[track_caller]
    pub fn run(&mut self, link: &mut GuestSocket, done: impl Fn(&GuestSocket) -> bool) {
        while !done(link) {
            if self.step(link) == CREDIT_REQUEST {
                link.fwd_cnt = link.received.len().try_into().unwrap();
                self.send(&link.packet(CREDIT_UPDATE));
            }
        }
    }

    /// Sends `data` as credit allows, and never asks for more.
    pub fn write(&mut self, link: &mut GuestSocket, mut data: &[u8]) {
        while !data.is_empty() {
            self.run(link, |link| link.credit() > 0);
            let len = data.len().min(link.credit()).min(64 << 10);
            self.send(&link.data(data.split_off(..len).unwrap()));
        }
    }

    /// Sends to a host that does not read until no credit is left, and returns what was sent.
    pub fn fill(&mut self, link: &mut GuestSocket) -> Vec<u8> {
        let mut sent = Vec::new();
        loop {
            self.send(&link.packet(CREDIT_REQUEST));
            // The answer to a stray packet comes in the same round as the update, or in a later one.
            for _ in 0..2 {
                self.send(&GuestSocket::new(0, 0).packet(RW));
                while let packet @ Packet { dst_port: 1.., .. } = self.next() {
                    link.take(&packet);
                }
            }
            if link.credit() == 0 {
                return sent;
            }
            let data = pattern(link.credit());
            self.write(link, &data);
            sent.extend(data);
            assert!(sent.len() < 4 << 20, "the device buffers without bound");
        }
    }

    /// Connects from the guest, or returns `None` if that is refused.
    pub fn call(&mut self, port: u32, host_port: u32) -> Option<GuestSocket> {
        let mut link = GuestSocket::new(port, host_port);
        self.send(&link.packet(REQUEST));
        let op = self.step(&mut link);
        assert!(op == RESPONSE || op == RST, "{op}");
        if op == RESPONSE { Some(link) } else { None }
    }

    /// Accepts the host's call.
    pub fn answer(&mut self) -> GuestSocket {
        let request = self.next();
        assert_eq!(request.op, REQUEST);
        let mut link = GuestSocket::new(request.dst_port, request.src_port);
        link.take(&request);
        self.send(&link.packet(RESPONSE));
        link
    }

    /// Both ends of a new connection.
    pub fn pair(&mut self) -> (GuestSocket, UnixStream) {
        let (port, stream) = self.machine.local_listeners.expect().unwrap();
        (self.call(1000, port).unwrap(), with_timeouts(stream))
    }

    /// Shows that the device has nothing to say: the answer to a stray packet comes next.
    #[track_caller]
    pub fn assert_quiet(&mut self) {
        for _ in 0..2 {
            let mut stray = GuestSocket::new(0, 0);
            self.send(&stray.packet(RW));
            assert_eq!(self.step(&mut stray), RST);
        }
    }
}

fn cut(mut at: GuestAddress, lens: &[u32], buffer: fn(GuestAddress, u32) -> Buffer) -> Vec<Buffer> {
    let next = |len: &u32| {
        let start = at;
        at = at.unchecked_add((*len).into());
        buffer(start, *len)
    };
    lens.iter().map(next).collect()
}

/// Turns a hang into a failure.
pub fn with_timeouts(stream: UnixStream) -> UnixStream {
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.set_write_timeout(Some(Duration::from_secs(60))).unwrap();
    stream
}

/// Bytes in which a lost or repeated piece shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

pub fn read(mut stream: &UnixStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

pub fn read_to_end(mut stream: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}
