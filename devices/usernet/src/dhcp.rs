//! DHCPv4 (RFC 2131) with one lease, for guests that configure themselves.

use std::net::Ipv4Addr;

use smoltcp::wire::{
    DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpMessageType, DhcpOption, DhcpPacket, DhcpRepr,
};

use crate::addresses::{DNS_V4, GATEWAY_V4, GUEST_V4, MTU, SUBNET_V4};
use crate::flow::{FlowKey, Protocol};
use crate::link::Link;
use crate::packet::send_udp;

// RFC 2132.
const OPTION_DNS: u8 = 6;
const OPTION_MTU: u8 = 26;

/// Some clients drop a message shorter than BOOTP's (RFC 1542, 2.1).
const MIN_MESSAGE_BYTES: usize = 300;

pub(crate) fn is_for_server(key: &FlowKey) -> bool {
    let servers = [Ipv4Addr::BROADCAST, GATEWAY_V4];
    servers.iter().any(|server| key.remote == (*server, DHCP_SERVER_PORT).into())
}

pub(crate) fn answer(link: &mut Link, message: &[u8]) {
    let Ok(packet) = DhcpPacket::new_checked(message) else { return };
    let Ok(request) = DhcpRepr::parse(&packet) else { return };
    let wanted = request.requested_ip.unwrap_or(request.client_ip);
    let message_type = match request.message_type {
        DhcpMessageType::Discover => DhcpMessageType::Offer,
        DhcpMessageType::Request if wanted == GUEST_V4 => DhcpMessageType::Ack,
        DhcpMessageType::Request => DhcpMessageType::Nak,
        _ => return,
    };
    let mut reply = DhcpRepr {
        message_type,
        secs: 0,
        your_ip: Ipv4Addr::UNSPECIFIED,
        server_identifier: Some(GATEWAY_V4),
        router: None,
        subnet_mask: None,
        requested_ip: None,
        parameter_request_list: None,
        dns_servers: None,
        max_size: None,
        lease_duration: None,
        renew_duration: None,
        rebind_duration: None,
        ..request
    };
    let options = [
        DhcpOption { kind: OPTION_DNS, data: &DNS_V4.octets() },
        DhcpOption { kind: OPTION_MTU, data: &MTU.to_be_bytes() },
    ];
    if message_type != DhcpMessageType::Nak {
        reply.your_ip = GUEST_V4;
        reply.router = Some(GATEWAY_V4);
        reply.subnet_mask = Some(SUBNET_V4.netmask());
        // The lease never ends.
        reply.lease_duration = Some(u32::MAX);
        reply.additional_options = &options;
    }
    let mut bytes = vec![0; reply.buffer_len().max(MIN_MESSAGE_BYTES)];
    if reply.emit(&mut DhcpPacket::new_unchecked(&mut bytes)).is_ok() {
        let guest = (Ipv4Addr::BROADCAST, DHCP_CLIENT_PORT).into();
        let remote = (GATEWAY_V4, DHCP_SERVER_PORT).into();
        send_udp(link, &FlowKey { protocol: Protocol::Udp, guest, remote }, &bytes);
    }
}
