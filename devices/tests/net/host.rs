//! The host's side: a network namespace, its interfaces, and a packet socket on one of them.

use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, recv, send,
    socket_with,
};

/// Moves this thread, and all that it starts, to a new namespace in which nothing speaks unasked.
pub fn enter_namespace() {
    turnstile_lab::enter_network_namespace();
    if let Err(error) = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1") {
        assert_eq!(error.kind(), io::ErrorKind::NotFound);
    }
}

/// Runs ip(8), and returns its output.
pub fn ip(arguments: &str) -> String {
    run("ip", arguments)
}

pub fn run(program: &str, arguments: &str) -> String {
    let output = Command::new(program).args(arguments.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{program} {arguments}: {}", output.stderr.escape_ascii());
    String::from_utf8(output.stdout).unwrap()
}

/// An Ethernet frame, and the part of virtio's header that comes before `num_buffers`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub header: [u8; 10],
    pub bytes: Vec<u8>,
}

impl Frame {
    /// The length of the Ethernet, IP and TCP headers.
    pub const HEADERS: usize = 54;

    /// A TCP segment from `port`, `len` bytes in all, for a MAC that is not the host's.
    pub fn new(port: u16, len: u16) -> Self {
        let ethernet = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 8, 0];
        let [high, low] = (len - 14).to_be_bytes();
        let ip = [0x45, 0, high, low, 0, 0, 0x40, 0, 64, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
        let [high, low] = port.to_be_bytes();
        let tcp = [high, low, 0, 9, 0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x10, 1, 0, 0, 0, 0, 0];
        let bytes = ethernet.into_iter().chain(ip).chain(tcp).chain((0..=250).cycle());
        Self { header: [0; 10], bytes: bytes.take(len.into()).collect() }
    }

    /// Leaves its checksum undone, and its payload still to be cut into pieces of 1000 bytes.
    pub fn unsegmented(self) -> Self {
        let needs_checksum = 1;
        let tcp_over_ipv4 = 1;
        Self { header: [needs_checksum, tcp_over_ipv4, 54, 0, 0xe8, 3, 34, 0, 16, 0], ..self }
    }

    /// The header without its length of the headers, which is only a hint.
    pub fn offloads(&self) -> Vec<u8> {
        [&self.header[..2], &self.header[4..]].concat()
    }
}

/// Sends frames out of an interface, and sees those that come in.
pub struct Wire(OwnedFd);

impl Wire {
    pub fn on(interface: &str) -> Self {
        const PACKET_VNET_HDR: i32 = 15;
        let socket =
            socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)
                .unwrap();
        set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(60))).unwrap();
        let address = libc::sockaddr_ll {
            sll_family: AddressFamily::PACKET.as_raw(),
            sll_protocol: u16::try_from(libc::ETH_P_IP).unwrap().to_be(),
            sll_ifindex: netdevice::name_to_index(&socket, interface).unwrap().cast_signed(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let fd = socket.as_raw_fd();
        let len = size_of_val(&address).try_into().unwrap();
        let on = 1_i32;
        // SAFETY: each call reads as many bytes as its pointer has.
        let results = unsafe {
            [
                libc::setsockopt(fd, libc::SOL_PACKET, PACKET_VNET_HDR, (&raw const on).cast(), 4),
                libc::bind(fd, (&raw const address).cast(), len),
            ]
        };
        assert_eq!(results, [0, 0], "{}", io::Error::last_os_error());
        Self(socket)
    }

    pub fn send(&self, frame: &Frame) {
        send(&self.0, &[&frame.header[..], &frame.bytes].concat(), SendFlags::empty()).unwrap();
    }

    pub fn receive(&self) -> Frame {
        let mut buffer = vec![0; 70_000];
        let (len, _) = recv(&self.0, &mut buffer, RecvFlags::empty()).unwrap();
        Frame { header: buffer[..10].try_into().unwrap(), bytes: buffer[10..len].to_vec() }
    }
}
