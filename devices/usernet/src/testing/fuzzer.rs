//! A guest and its peers that do whatever the input says.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, TcpControl};

use super::rig::{GUEST, Rig, Stream, frame};
use crate::addresses::{DNS_ADDRESSES, DNS_PORT, GATEWAYS, GUEST_ADDRESSES};
use crate::packet::ip_header;

const MAX_STREAMS: usize = 8;
const MAX_PEERS: usize = 32;

/// Makes what it can of any bytes: segments of live connections, datagrams, damaged frames, and the
/// acts of peers. The stack must not panic or spin, and must serve a new connection afterwards.
pub fn fuzz(bytes: &[u8]) {
    let mut rig = Rig::default();
    let (stream, peer) = rig.connect(1);
    peer.set_nonblocking(true).unwrap();
    let mut fuzzer = Fuzzer { rig, input: bytes.iter(), streams: vec![stream], peers: vec![peer] };
    while fuzzer.input.len() > 0 {
        fuzzer.step();
    }
    let Fuzzer { mut rig, peers, .. } = fuzzer;
    drop(peers);
    rig.advance(Duration::ZERO);
    let mut rounds = 0;
    while rig.link.recv(&mut [0]).is_ok() {
        rounds += 1;
        assert!(rounds < 1000, "the stack sends without end");
        rig.segments();
        rig.advance(Duration::ZERO);
    }
    while rig.server.accept().is_ok() {}
    let (stream, mut peer) = rig.connect(u16::MAX);
    rig.send(&stream, TcpControl::Fin, b"alive");
    let mut received = Vec::new();
    peer.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    peer.read_to_end(&mut received).unwrap();
    assert_eq!(received, b"alive");
}

struct Fuzzer<'a> {
    rig: Rig,
    input: std::slice::Iter<'a, u8>,
    streams: Vec<Stream>,
    peers: Vec<TcpStream>,
}

impl Fuzzer<'_> {
    fn step(&mut self) {
        let index = usize::from(self.byte()) % self.streams.len();
        match self.byte() % 16 {
            0 => self.open(),
            1..5 => {
                let frame = self.segment(index);
                self.rig.send_frame(&frame);
            }
            5 => self.shift_numbers(index),
            6..8 => {
                let mut frame =
                    if self.one_of(&[true, false]) { self.segment(index) } else { self.datagram() };
                for _ in 0..self.byte() % 4 {
                    let position = usize::from(self.byte() % 96) % frame.len();
                    frame[position] = self.byte();
                }
                let len = self.one_of(&[usize::MAX, usize::MAX, usize::MAX, 0, 20, 40, 60]);
                self.rig.send_frame(&frame[..len.min(frame.len())]);
            }
            8..10 => self.act_as_peer(),
            10 => {
                let millis = self.one_of(&[1, 1000, 3000, 80_000]);
                self.rig.advance(Duration::from_millis(millis));
            }
            11..13 => self.rig.advance(Duration::ZERO),
            _ => self.follow(),
        }
    }

    fn open(&mut self) {
        if self.streams.len() >= MAX_STREAMS || self.peers.len() >= MAX_PEERS {
            return;
        }
        let version = self.one_of(&[0, 1]);
        if self.one_of(&[true, false, false]) {
            let client = self.rig.client();
            client.set_nonblocking(true).unwrap();
            return self.peers.push(client);
        }
        let guest = (GUEST_ADDRESSES[version].0, 1 + u16::from(self.byte() % 4)).into();
        let stream = Stream::new(guest, self.remote(version));
        self.rig.send(&stream, TcpControl::Syn, &[]);
        self.streams.push(stream);
    }

    fn remote(&mut self, version: usize) -> SocketAddr {
        let server = (GATEWAYS[version], self.rig.server.local_addr().unwrap().port());
        self.one_of(&[server, (DNS_ADDRESSES[version], DNS_PORT)]).into()
    }

    fn segment(&mut self, index: usize) -> Vec<u8> {
        use TcpControl::{Fin, None, Psh, Rst, Syn};
        let control =
            self.one_of(&[None, None, None, None, None, None, Psh, Psh, Psh, Fin, Syn, Rst]);
        let payload = vec![7; self.one_of(&[0, 0, 1, 100, 30_000, 65_000])];
        let has_ack = self.byte() < 240;
        let stream = &mut self.streams[index];
        let frame = stream.frame(control, has_ack, &payload);
        stream.sequence += payload.len();
        frame
    }

    fn shift_numbers(&mut self, index: usize) {
        let far = self.one_of(&[0, 0, 30_000, -30_000, 0xffff, 0x7fff8, 1 << 30, i32::MAX]);
        let distance = far.wrapping_add(self.one_of(&[-1, 0, 1, 2]));
        let window = self.one_of(&[0, 0, 1, u16::MAX]);
        let choice = self.byte() % 3;
        let stream = &mut self.streams[index];
        match choice {
            0 => stream.sequence.0 = stream.sequence.0.wrapping_add(distance),
            1 => stream.ack.0 = stream.ack.0.wrapping_add(distance),
            _ => stream.window = window,
        }
    }

    /// A frame of UDP, DNS, DHCP, ICMP or ARP, with a start that gets past the first checks.
    fn datagram(&mut self) -> Vec<u8> {
        let version = self.one_of(&[0, 1]);
        let mut remote = self.remote(version);
        let mut body: Vec<u8> = (0..self.byte() % 32).map(|_| self.byte()).collect();
        let guest = GUEST_ADDRESSES[version].0;
        let choice = self.byte() % 6;
        if choice == 0 {
            let header = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
            return [&[0xff; 12][..], &header, &body, &[10, 0, 2, 2].repeat(5)].concat();
        }
        if choice == 1 {
            remote.set_port(smoltcp::wire::DHCP_SERVER_PORT);
            let cookie_and_discover = [99, 130, 83, 99, 53, 1, 1];
            body = [&[1, 1, 6][..], &[0; 233], &cookie_and_discover, &body].concat();
        }
        let (protocol, header) = if choice < 4 {
            let len = u16::try_from(8 + body.len()).unwrap();
            (IpProtocol::Udp, [1, remote.port(), len, 0])
        } else {
            let kind = self.one_of(&[8, 128, 135]);
            ([IpProtocol::Icmp, IpProtocol::Icmpv6][version], [kind << 8, 0, 1, 1])
        };
        let payload = [header.map(u16::to_be_bytes).concat(), body].concat();
        let header = ip_header([guest, remote.ip()], protocol, payload.len());
        let mut packet = vec![0; header.header_len()];
        header.emit(&mut packet, &ChecksumCapabilities::default());
        frame(guest, &[packet, payload].concat())
    }

    /// A peer's socket may be in any state, so what it refuses is ignored.
    fn act_as_peer(&mut self) {
        if let Ok((peer, _)) = self.rig.server.accept() {
            peer.set_nonblocking(true).unwrap();
            self.peers.push(peer);
        }
        let mut buffer = vec![self.byte(); self.one_of(&[1, 20, 65_500, 200_000])];
        if let Ok((_, asker)) = self.rig.udp_server.recv_from(&mut [0]) {
            let _ = self.rig.udp_server.send_to(&buffer, asker);
        }
        let index = usize::from(self.byte()) % self.peers.len();
        match self.byte() % 8 {
            0..4 => _ = self.peers[index].write(&buffer),
            4 => _ = self.peers[index].shutdown(std::net::Shutdown::Write),
            5 if self.peers.len() > 1 => _ = self.peers.swap_remove(index),
            _ => _ = self.peers[index].read(&mut buffer),
        }
    }

    /// Reads the link, and brings each stream's numbers up to date.
    fn follow(&mut self) {
        for (segment, len) in self.rig.segments() {
            let ports = (segment.dst_port, segment.src_port);
            let is_its = |it: &&mut Stream| (it.guest.port(), it.remote.port()) == ports;
            if let Some(stream) = self.streams.iter_mut().find(is_its) {
                stream.follow(&segment, len);
            } else if segment.control == TcpControl::Syn {
                let mut stream =
                    Stream::new((GUEST, ports.0).into(), (GATEWAYS[0], ports.1).into());
                stream.follow(&segment, len);
                self.rig.send_frame(&stream.frame(TcpControl::Syn, true, &[]));
                stream.sequence += 1;
                self.streams.push(stream);
            }
        }
    }

    /// After the input's end, this gives zeroes.
    fn byte(&mut self) -> u8 {
        self.input.next().copied().unwrap_or(0)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }
}
