//! The stack, its link and its servers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use smoltcp::wire::{EthernetFrame, IpProtocol, TcpControl, TcpRepr, TcpSeqNumber};

use crate::addresses::{GATEWAY_MAC, GATEWAYS, GUEST_ADDRESSES, GUEST_MAC};
use crate::firewall::Firewall;
use crate::link::{self, Link, MAX_DATAGRAM_BYTES};
use crate::options::Framing;
use crate::packet::{IpPacket, bare_segment, ether_type_for, tcp_packet};
use crate::publish::GuestPort;
use crate::stack::Stack;

pub(super) const GUEST: IpAddr = GUEST_ADDRESSES[0].0;
const PUBLISHED_PORT: u16 = 80;

/// A stack, the guest's end of its link, and the servers that the guest can reach.
pub struct Rig {
    stack: Stack,
    pub(super) link: UnixDatagram,
    now: Instant,
    /// The server behind the gateway's address, which is also the name server.
    pub(super) server: TcpListener,
    pub(super) udp_server: UdpSocket,
    published: SocketAddr,
}

/// One of the guest's TCP connections. Only the test changes the numbers.
#[derive(Clone, Copy)]
pub struct Stream {
    pub(super) guest: SocketAddr,
    pub(super) remote: SocketAddr,
    /// The next segment's sequence number.
    pub sequence: TcpSeqNumber,
    /// The next segment's acknowledgement number.
    pub ack: TcpSeqNumber,
    /// The next segment's window.
    pub window: u16,
}

impl Default for Rig {
    fn default() -> Self {
        let (server, udp_server) = loop {
            let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            if let Ok(udp_server) = UdpSocket::bind(server.local_addr().unwrap()) {
                break (server, udp_server);
            }
        };
        let address = server.local_addr().unwrap();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let published = listener.local_addr().unwrap();
        listener.set_nonblocking(true).unwrap();
        server.set_nonblocking(true).unwrap();
        udp_server.set_nonblocking(true).unwrap();
        let rules = vec![format!("{}:{}", GATEWAYS[0], address.port()).parse().unwrap()];
        let firewall = Firewall::new(rules, vec![address; 2]).unwrap();
        let (near, far) = link::pair().unwrap();
        // The link should fill now and then.
        rustix::net::sockopt::set_socket_send_buffer_size(&far, 100_000).unwrap();
        let bound = vec![(listener.into(), GuestPort { number: PUBLISHED_PORT, is_udp: false })];
        let stack =
            Stack::new(Link::new(far, Framing::Ethernet).unwrap(), firewall, bound).unwrap();
        Self { stack, link: near.into(), now: Instant::now(), server, udp_server, published }
    }
}

impl Rig {
    /// Moves the clock, and lets the stack do what is due.
    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        for round in 0.. {
            self.stack.wait(Some(Duration::ZERO)).unwrap();
            self.stack.work(self.now).unwrap();
            if round >= 2 && self.timeout() != Some(Duration::ZERO) {
                break;
            }
            assert!(round < 1000, "the stack spins");
        }
    }

    /// How long the stack would sleep.
    pub fn timeout(&self) -> Option<Duration> {
        self.stack.timeout(self.now)
    }

    /// A client of the published port.
    pub fn client(&self) -> TcpStream {
        TcpStream::connect(self.published).unwrap()
    }

    /// Connects the guest to the server. Returns both ends.
    pub fn connect(&mut self, guest_port: u16) -> (Stream, TcpStream) {
        let remote = (GATEWAYS[0], self.server.local_addr().unwrap().port()).into();
        let mut stream = Stream::new((GUEST, guest_port).into(), remote);
        self.send(&stream, TcpControl::Syn, &[]);
        self.server.set_nonblocking(false).unwrap();
        let (peer, _) = self.server.accept().unwrap();
        self.server.set_nonblocking(true).unwrap();
        self.advance(Duration::ZERO);
        let (answer, _) =
            self.segments().into_iter().rfind(|(it, _)| it.dst_port == guest_port).unwrap();
        stream.follow(&answer, 0);
        self.send(&stream, TcpControl::None, &[]);
        (stream, peer)
    }

    /// Has the guest send one segment, which acknowledges unless it is a SYN.
    pub fn send(&mut self, stream: &Stream, control: TcpControl, payload: &[u8]) {
        self.send_frame(&stream.frame(control, control != TcpControl::Syn, payload));
        self.advance(Duration::ZERO);
    }

    /// Takes all frames from the link, and returns the header and the length of each TCP segment.
    pub fn segments(&mut self) -> Vec<(TcpRepr<'static>, usize)> {
        let mut segments = Vec::new();
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        while let Ok(len) = self.link.recv(&mut buffer) {
            let frame = EthernetFrame::new_checked(&buffer[..len]).unwrap();
            if let Some(packet) = IpPacket::parse(frame.ethertype(), frame.payload())
                && packet.protocol == IpProtocol::Tcp
            {
                let (_, segment) = packet.tcp().unwrap();
                segments.push((TcpRepr { payload: &[], ..segment }, segment.payload.len()));
            }
        }
        segments
    }

    pub(super) fn send_frame(&self, frame: &[u8]) {
        // A guest loses frames too when the link is full.
        let _ = self.link.send(frame);
    }
}

impl Stream {
    pub(super) fn new(guest: SocketAddr, remote: SocketAddr) -> Self {
        let sequence = TcpSeqNumber(i32::MAX - 1000);
        Self { guest, remote, sequence, ack: TcpSeqNumber(0), window: u16::MAX }
    }

    /// Takes the numbers that an honest guest would have after `segment`, with `len` bytes of data.
    pub fn follow(&mut self, segment: &TcpRepr<'_>, len: usize) {
        self.ack = segment.seq_number + segment.segment_len() + len;
        self.sequence = segment.ack_number.unwrap_or(self.sequence);
    }

    pub(super) fn frame(&self, control: TcpControl, has_ack: bool, payload: &[u8]) -> Vec<u8> {
        let is_syn = control == TcpControl::Syn;
        let segment = TcpRepr {
            control,
            seq_number: self.sequence,
            ack_number: has_ack.then_some(self.ack),
            window_len: self.window,
            window_scale: is_syn.then_some(2),
            max_seg_size: is_syn.then_some(30_000),
            sack_permitted: is_syn,
            payload,
            ..bare_segment(self.guest, self.remote)
        };
        frame(self.guest.ip(), &tcp_packet([self.guest.ip(), self.remote.ip()], &segment))
    }
}

pub(super) fn frame(source: IpAddr, packet: &[u8]) -> Vec<u8> {
    let ether_type = u16::from(ether_type_for(source)).to_be_bytes();
    [&GATEWAY_MAC[..], &GUEST_MAC, &ether_type, packet].concat()
}
