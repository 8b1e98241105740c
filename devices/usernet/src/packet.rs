//! Reads the guest's IP packets, and writes those for it that no TCP socket makes.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    EthernetProtocol, Icmpv4Message, Icmpv4Packet, Icmpv6Message, Icmpv6Packet, IpProtocol, IpRepr,
    Ipv4Packet, Ipv4Repr, Ipv6Packet, Ipv6Repr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
    UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

use crate::addresses::{GATEWAYS, MTU};
use crate::flow::{FlowKey, Protocol};
use crate::link::Link;

/// Neighbour discovery takes no other value (RFC 4861, 7.1.2).
const HOP_LIMIT: u8 = 255;

const ICMP_HEADER_LEN: usize = 8;

/// An IP packet from the guest. Its transport's checksum may be unfinished, and is never checked.
pub(crate) struct IpPacket<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    pub payload: &'a [u8],
    /// The whole packet.
    pub bytes: &'a [u8],
}

impl<'a> IpPacket<'a> {
    /// Returns `None` for a malformed packet, and for a fragment of IPv4.
    pub fn parse(ether_type: EthernetProtocol, bytes: &'a [u8]) -> Option<Self> {
        let (header, payload): (IpRepr, _) = match ether_type {
            EthernetProtocol::Ipv4 => {
                let packet = Ipv4Packet::new_checked(bytes).ok()?;
                let header = Ipv4Repr::parse(&packet, &ChecksumCapabilities::ignored()).ok()?;
                (header.into(), packet.payload())
            }
            EthernetProtocol::Ipv6 => {
                let packet = Ipv6Packet::new_checked(bytes).ok()?;
                (Ipv6Repr::parse(&packet).ok()?.into(), packet.payload())
            }
            _ => return None,
        };
        Some(Self {
            source: header.src_addr().into(),
            destination: header.dst_addr().into(),
            protocol: header.next_header(),
            payload,
            bytes,
        })
    }

    pub fn tcp(&self) -> Option<(FlowKey, TcpRepr<'a>)> {
        let packet = TcpPacket::new_checked(self.payload).ok()?;
        let ignored = ChecksumCapabilities::ignored();
        let segment =
            TcpRepr::parse(&packet, &self.source.into(), &self.destination.into(), &ignored)
                .ok()?;
        Some((self.key(Protocol::Tcp, segment.src_port, segment.dst_port), segment))
    }

    pub fn udp(&self) -> Option<(FlowKey, &'a [u8])> {
        let packet = UdpPacket::new_checked(self.payload).ok()?;
        Some((self.key(Protocol::Udp, packet.src_port(), packet.dst_port()), packet.payload()))
    }

    /// The flow of an echo request, whose whole ICMP message is the packet's payload.
    pub fn echo_request(&self) -> Option<FlowKey> {
        // The two versions of ICMP differ here only in the message's type.
        let message = Icmpv4Packet::new_checked(self.payload).ok()?;
        let request: u8 = match self.source {
            IpAddr::V4(_) => Icmpv4Message::EchoRequest.into(),
            IpAddr::V6(_) => Icmpv6Message::EchoRequest.into(),
        };
        if self.protocol != icmp_for(self.source) || u8::from(message.msg_type()) != request {
            return None;
        }
        Some(self.key(Protocol::Ping, message.echo_ident(), 0))
    }

    fn key(&self, protocol: Protocol, guest_port: u16, remote_port: u16) -> FlowKey {
        let guest = SocketAddr::new(self.source, guest_port);
        FlowKey { protocol, guest, remote: SocketAddr::new(self.destination, remote_port) }
    }
}

pub(crate) fn ether_type_for(address: IpAddr) -> EthernetProtocol {
    if address.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 }
}

fn icmp_for(address: IpAddr) -> IpProtocol {
    if address.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 }
}

/// The header of a packet from the first address to the second, which are of one version.
pub(crate) fn ip_header([from, to]: [IpAddr; 2], protocol: IpProtocol, len: usize) -> IpRepr {
    IpRepr::new(from.into(), to.into(), protocol, len, HOP_LIMIT)
}

/// Sends a packet whose payload `fill` writes, unless it is too long for the link.
pub(crate) fn send_ip(link: &mut Link, header: &IpRepr, fill: impl FnOnce(&mut [u8])) {
    if header.buffer_len() > MTU.into() {
        return log::debug!("dropped a packet of {} bytes for the guest", header.buffer_len());
    }
    link.send(ether_type_for(header.dst_addr().into()), header.buffer_len(), |bytes| {
        header.emit(&mut *bytes, &ChecksumCapabilities::default());
        fill(&mut bytes[header.header_len()..]);
    });
}

pub(crate) fn send_udp(link: &mut Link, key: &FlowKey, payload: &[u8]) {
    let len = UDP_HEADER_LEN + payload.len();
    let header = ip_header([key.remote.ip(), key.guest.ip()], IpProtocol::Udp, len);
    send_ip(link, &header, |bytes| {
        UdpRepr { src_port: key.remote.port(), dst_port: key.guest.port() }.emit(
            &mut UdpPacket::new_unchecked(bytes),
            &header.src_addr(),
            &header.dst_addr(),
            payload.len(),
            |bytes| bytes.copy_from_slice(payload),
            &ChecksumCapabilities::default(),
        );
    });
}

/// Sends an echo reply with the sequence number and the data of `echo`, a request or a reply.
pub(crate) fn send_echo_reply(link: &mut Link, key: &FlowKey, echo: &[u8]) {
    if echo.len() < ICMP_HEADER_LEN {
        return;
    }
    let reply = match key.guest {
        SocketAddr::V4(_) => Icmpv4Message::EchoReply.into(),
        SocketAddr::V6(_) => Icmpv6Message::EchoReply.into(),
    };
    send_icmp(link, [key.remote.ip(), key.guest.ip()], [reply, 0], echo.len(), |bytes| {
        bytes.copy_from_slice(echo);
        Icmpv4Packet::new_unchecked(bytes).set_echo_ident(key.guest.port());
    });
}

/// Why the guest's packet has gone nowhere.
#[derive(Clone, Copy)]
pub(crate) enum Unreachable {
    Host,
    Port,
    Prohibited,
}

/// Tells the guest that a packet of `key`'s has not arrived. The error quotes the start of that
/// packet, in which `sequence` is the sequence number of TCP or of an echo request.
pub(crate) fn send_unreachable(link: &mut Link, key: &FlowKey, why: Unreachable, sequence: u32) {
    // RFC 792 and RFC 1812, 5.2.7.1; RFC 4443, 3.1.
    let (code_v4, code_v6) = match why {
        Unreachable::Host => (1, 0),
        Unreachable::Port => (3, 4),
        Unreachable::Prohibited => (13, 1),
    };
    let guest = key.guest.ip();
    let (gateway, kind, echo) = if guest.is_ipv4() {
        let kind = [Icmpv4Message::DstUnreachable.into(), code_v4];
        (GATEWAYS[0], kind, Icmpv4Message::EchoRequest.into())
    } else {
        let kind = [Icmpv6Message::DstUnreachable.into(), code_v6];
        (GATEWAYS[1], kind, Icmpv6Message::EchoRequest.into())
    };
    let own_port = u32::from(key.guest.port()) << 16;
    let ports = own_port | u32::from(key.remote.port());
    let (protocol, words) = match key.protocol {
        Protocol::Tcp => (IpProtocol::Tcp, [ports, sequence]),
        Protocol::Udp => (IpProtocol::Udp, [ports, sequence]),
        Protocol::Ping => {
            (icmp_for(guest), [u32::from_be_bytes([echo, 0, 0, 0]), own_port | sequence])
        }
    };
    let start = words.map(u32::to_be_bytes).concat();
    let quoted = ip_header([guest, key.remote.ip()], protocol, start.len());
    send_icmp(link, [gateway, guest], kind, ICMP_HEADER_LEN + quoted.buffer_len(), |bytes| {
        let (unused, quote) = bytes.split_at_mut(ICMP_HEADER_LEN);
        unused.fill(0);
        quoted.emit(&mut *quote, &ChecksumCapabilities::default());
        quote[quoted.header_len()..].copy_from_slice(&start);
    });
}

/// Sends what `fill` writes, with this type and code and its checksum.
fn send_icmp(
    link: &mut Link,
    ends: [IpAddr; 2],
    type_and_code: [u8; 2],
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) {
    let header = ip_header(ends, icmp_for(ends[0]), len);
    send_ip(link, &header, |bytes| {
        fill(bytes);
        bytes[..2].copy_from_slice(&type_and_code);
        match header {
            IpRepr::Ipv4(_) => Icmpv4Packet::new_unchecked(bytes).fill_checksum(),
            IpRepr::Ipv6(ip) => {
                Icmpv6Packet::new_unchecked(bytes).fill_checksum(&ip.src_addr, &ip.dst_addr);
            }
        }
    });
}

/// An empty segment, with no flag and no option.
pub(crate) fn bare_segment(from: SocketAddr, to: SocketAddr) -> TcpRepr<'static> {
    TcpRepr {
        src_port: from.port(),
        dst_port: to.port(),
        control: TcpControl::None,
        seq_number: TcpSeqNumber(0),
        ack_number: None,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// The IP packet that carries `segment` from the first address to the second.
pub(crate) fn tcp_packet(ends: [IpAddr; 2], segment: &TcpRepr<'_>) -> Vec<u8> {
    let header = ip_header(ends, IpProtocol::Tcp, segment.buffer_len());
    let checksums = ChecksumCapabilities::default();
    let mut bytes = vec![0; header.buffer_len()];
    header.emit(&mut bytes, &checksums);
    let mut packet = TcpPacket::new_unchecked(&mut bytes[header.header_len()..]);
    segment.emit(&mut packet, &header.src_addr(), &header.dst_addr(), &checksums);
    bytes
}

/// Answers a segment that belongs to no connection (RFC 9293, 3.10.7.1).
pub(crate) fn send_reset(link: &mut Link, key: &FlowKey, cause: &TcpRepr<'_>) {
    if cause.control == TcpControl::Rst {
        return;
    }
    let mut reset = TcpRepr { control: TcpControl::Rst, ..bare_segment(key.remote, key.guest) };
    match cause.ack_number {
        Some(ack) => reset.seq_number = ack,
        None => reset.ack_number = Some(cause.seq_number + cause.segment_len()),
    }
    let packet = tcp_packet([key.remote.ip(), key.guest.ip()], &reset);
    link.send(ether_type_for(key.guest.ip()), packet.len(), |bytes| bytes.copy_from_slice(&packet));
}
