//! Tells the guest the gateway's MAC, by ARP and by neighbour discovery.

use std::net::IpAddr;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetProtocol, Icmpv6Message,
    Icmpv6Packet, Icmpv6Repr, IpProtocol, NdiscNeighborFlags, NdiscRepr,
};

use crate::addresses::{GATEWAY_MAC, is_helper};
use crate::link::Link;
use crate::packet::{IpPacket, ip_header, send_ip};

pub(crate) fn answer_arp(link: &mut Link, bytes: &[u8]) {
    let Ok(ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr: asker_mac,
        source_protocol_addr: asker,
        target_protocol_addr: target,
        ..
    }) = ArpPacket::new_checked(bytes).and_then(|packet| ArpRepr::parse(&packet))
    else {
        return;
    };
    if is_helper(target.into()) {
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: EthernetAddress(GATEWAY_MAC),
            source_protocol_addr: target,
            target_hardware_addr: asker_mac,
            target_protocol_addr: asker,
        };
        let fill = |bytes: &mut [u8]| reply.emit(&mut ArpPacket::new_unchecked(bytes));
        link.send(EthernetProtocol::Arp, reply.buffer_len(), fill);
    }
}

/// Does nothing unless `packet` asks for one of the helper's addresses (RFC 4861, 7.2.4).
pub(crate) fn answer_solicitation(link: &mut Link, packet: &IpPacket<'_>) {
    let IpAddr::V6(asker) = packet.source else { return };
    let Ok(message) = Icmpv6Packet::new_checked(packet.payload) else { return };
    if message.msg_type() != Icmpv6Message::NeighborSolicit || asker.is_unspecified() {
        return;
    }
    let target = message.target_addr();
    if !is_helper(target.into()) {
        return;
    }
    let reply = Icmpv6Repr::Ndisc(NdiscRepr::NeighborAdvert {
        // Without the router flag, the guest would drop its default route.
        flags: NdiscNeighborFlags::all(),
        target_addr: target,
        lladdr: Some(EthernetAddress(GATEWAY_MAC).into()),
    });
    let header = ip_header([target.into(), packet.source], IpProtocol::Icmpv6, reply.buffer_len());
    send_ip(link, &header, |bytes| {
        let mut message = Icmpv6Packet::new_unchecked(bytes);
        reply.emit(&target, &asker, &mut message, &ChecksumCapabilities::default());
    });
}
