//! Three namespaces: a guest, its host, and a world that holds stand-ins for everything else. The
//! test's thread becomes the host. The world has no route out, whatever its addresses look like.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use rustix::thread::{Gid, Uid, UnshareFlags, set_thread_res_gid, set_thread_res_uid};
use tempfile::NamedTempFile;
use turnstile_usernet::{
    Error, Framing, GATEWAYS, GUEST_ADDRESSES, GUEST_MAC, MTU, Network, Options,
};

use crate::namespace::{Namespace, on_thread, sh, unshare};
use crate::tap::{self, Relay};

pub const TIMEOUT: Duration = Duration::from_secs(20);

pub const PUBLIC: [&str; 2] = ["11.0.0.2", "[2a00::2]"];
pub const PRIVATE: [&str; 2] = ["10.1.0.2", "[fd00::2]"];
pub const GATEWAY: [&str; 2] = ["10.0.2.2", "[fd74:7572:6e73::2]"];
pub const HOST_PUBLIC: [&str; 2] = ["11.0.0.1", "[2a00::1]"];

/// A second address in one subnet, which is never the source of a packet.
pub const HOST_SECONDARY: &str = "11.0.0.9";

const NOBODY: u32 = 65534;

pub struct Site {
    pub guest: Namespace,
    pub world: Namespace,
    resolv_conf: NamedTempFile,
    tap: File,
    framing: Framing,
}

/// A guest's network, while it runs.
pub struct Running {
    pub relay: Relay,
    pub network: Network,
}

impl Site {
    pub fn new() -> Self {
        Self::with_framing(Framing::Virtio)
    }

    pub fn with_framing(framing: Framing) -> Self {
        turnstile_sys::descriptors::allow_all();
        let guest = Namespace::new();
        let world = Namespace::new();
        unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS | UnshareFlags::FS);
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        let resolv_conf = NamedTempFile::new().unwrap();
        mount_bind(resolv_conf.path(), "/etc/resolv.conf").unwrap();
        sh(&format!(
            "chmod 644 /etc/resolv.conf; ip link set lo up
            echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
            ip link add wan up type veth peer name wan netns {}
            for a in 11.0.0.1/24 {HOST_SECONDARY}/24 '2a00::1/64 nodad'; do ip addr add $a dev wan; done",
            world.path()
        ));
        world.run(|| {
            sh("echo 0 >/proc/sys/net/ipv6/conf/wan/accept_dad; ip link set wan up
                for a in 11.0.0.2/24 10.1.0.2 169.254.7.7; do ip addr add $a dev wan; done
                for a in 2a00::2/64 fd00::2 64:ff9b::a01:2 2002:a01:2::2; do
                    ip addr add $a dev wan nodad
                done")
        });
        sh("ip route add default via 11.0.0.2; ip route add default via 2a00::2");
        let tap = guest.run(|| {
            let tap = tap::open(framing);
            let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
            sh(&format!(
                "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
                ip link set eth0 address {mac} mtu {MTU} txqueuelen 10000 up"
            ));
            for ((address, prefix_len), gateway) in GUEST_ADDRESSES.into_iter().zip(GATEWAYS) {
                sh(&format!(
                    "ip addr add {address}/{prefix_len} dev eth0; ip route add default via {gateway}"
                ));
            }
            tap
        });
        Self { guest, world, resolv_conf, tap, framing }
    }

    pub fn set_resolv_conf(&self, text: &str) {
        fs::write(self.resolv_conf.path(), text).unwrap();
    }

    /// Starts the network as an ordinary user. `words` are rules, and `-p` values after a `-p`.
    pub fn try_start(&self, words: &str) -> Result<Running, Error> {
        let (allow, publish) = words.split_once("-p").unwrap_or((words, ""));
        let options = Options {
            allow: allow.split_whitespace().map(|it| it.parse().unwrap()).collect(),
            publish: publish.split_whitespace().map(|it| it.parse().unwrap()).collect(),
        };
        let (network, link) = on_thread(|| {
            let gid = Gid::from_raw(NOBODY);
            let uid = Uid::from_raw(NOBODY);
            set_thread_res_gid(gid, gid, gid).unwrap();
            set_thread_res_uid(uid, uid, uid).unwrap();
            Network::start(&options, self.framing)
        })?;
        Ok(Running { relay: Relay::start(&self.tap, link), network })
    }

    pub fn start(&self, words: &str) -> Running {
        self.try_start(words).unwrap()
    }

    /// Connects from the guest.
    pub fn connect(&self, address: &str, port: u16) -> io::Result<TcpStream> {
        self.guest.run(|| connect(address, port))
    }

    /// A connection from the guest to a server in the world: the guest's end, and the server's.
    pub fn pair(&self, address: &str) -> (TcpStream, TcpStream) {
        let server = self.world.run(|| listen(0));
        let client = self.connect(address, server.local_addr().unwrap().port()).unwrap();
        (client, accept(&server))
    }

    /// A UDP socket in the guest.
    pub fn udp_to(&self, address: &str, port: u16) -> UdpSocket {
        let socket = self.guest.run(|| udp("[::]:0"));
        socket.connect(format!("{address}:{port}")).unwrap();
        socket
    }
}

impl Drop for Site {
    /// The thread may make another site, and nothing can be mounted on a file that is deleted.
    fn drop(&mut self) {
        unmount("/etc/resolv.conf", UnmountFlags::DETACH).unwrap();
    }
}

impl Running {
    /// A number from the helper's `status` file.
    pub fn status(&self, key: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/status", self.network.id())).unwrap();
        let line = text.lines().find(|line| line.starts_with(&format!("{key}:"))).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.network.id())).unwrap().count()
    }

    /// Waits until the helper has slept through all of `time`.
    pub fn wait_until_asleep_for(&self, time: Duration) {
        let switches =
            || self.status("voluntary_ctxt_switches") + self.status("nonvoluntary_ctxt_switches");
        wait_until("the helper sleeps", || {
            let before = switches();
            thread::sleep(time);
            switches() == before
        });
    }
}

pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !is_done() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Listens on every address of both versions.
pub fn listen(port: u16) -> TcpListener {
    let listener = TcpListener::bind(format!("[::]:{port}")).unwrap();
    rustix::net::listen(&listener, 4096).unwrap();
    listener
}

/// Another test's child may hold a copy of a socket between its fork and its exec.
pub fn wait_until_free(port: u16) {
    wait_until("the port is free", || TcpListener::bind(("127.0.0.1", port)).is_ok());
}

pub fn accept(listener: &TcpListener) -> TcpStream {
    assert!(turnstile_sys::wait_readable([listener.as_fd()], Some(TIMEOUT)).unwrap()[0]);
    with_timeouts(listener.accept().unwrap().0)
}

pub fn connect(address: &str, port: u16) -> io::Result<TcpStream> {
    let address = format!("{address}:{port}").parse().unwrap();
    TcpStream::connect_timeout(&address, TIMEOUT).map(with_timeouts)
}

fn with_timeouts(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(TIMEOUT)).unwrap();
    stream
}

pub fn udp(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

/// Its length is prime, so that a piece that is lost or repeated shows.
fn pattern() -> Vec<u8> {
    (0..1_000_003_u32).map(|index| index.wrapping_mul(0x9e37_79b9).to_be_bytes()[0]).collect()
}

/// Writes `len` bytes of the pattern, and half-closes.
pub fn write_pattern(mut stream: &TcpStream, len: usize) {
    let pattern = pattern();
    for start in (0..len).step_by(pattern.len()) {
        stream.write_all(&pattern[..pattern.len().min(len - start)]).unwrap();
    }
    stream.shutdown(Shutdown::Write).unwrap();
}

/// Expects `len` bytes of the pattern, and a clean end.
pub fn read_pattern(mut stream: &TcpStream, len: usize) {
    let pattern = pattern();
    let mut buffer = vec![0; pattern.len()];
    for start in (0..len).step_by(pattern.len()) {
        let piece = &mut buffer[..pattern.len().min(len - start)];
        stream.read_exact(piece).unwrap();
        assert!(pattern.starts_with(piece), "the data after byte {start} is wrong");
    }
    assert_eq!(stream.read(&mut buffer).unwrap(), 0);
}

pub fn transfer(from: &TcpStream, to: &TcpStream, len: usize) {
    thread::scope(|scope| {
        scope.spawn(|| write_pattern(from, len));
        read_pattern(to, len);
    });
}

pub fn say(mut from: &TcpStream, mut to: &TcpStream) {
    let mut word = [0; 5];
    from.write_all(b"hello").unwrap();
    to.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"hello");
}

/// Reads to the end, which must be a reset. Returns what came before it.
pub fn read_until_reset(mut stream: &TcpStream) -> Vec<u8> {
    let mut data = Vec::new();
    assert_eq!(stream.read_to_end(&mut data).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    data
}
