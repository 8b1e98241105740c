//! The addresses on the link. They are the same for every VM, so a restored guest needs no change.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::Ipv4Net;

/// The address that the guest's network device must have. Every frame is sent to it.
pub const GUEST_MAC: [u8; 6] = [0x02, 0x54, 10, 0, 2, 15];
pub(crate) const GATEWAY_MAC: [u8; 6] = [0x02, 0x54, 10, 0, 2, 2];

/// The largest IP packet on the link.
pub const MTU: u16 = 65520;

pub(crate) const SUBNET_V4: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 2, 0), 24);
pub(crate) const GUEST_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub(crate) const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub(crate) const DNS_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);

/// The guest's addresses, each with the length of its prefix.
pub const GUEST_ADDRESSES: [(IpAddr, u8); 2] =
    [(IpAddr::V4(GUEST_V4), SUBNET_V4.prefix_len()), (on_link_v6(0x15), 64)];

/// The guest's default routes, in the order of [`GUEST_ADDRESSES`].
pub const GATEWAYS: [IpAddr; 2] = [IpAddr::V4(GATEWAY_V4), on_link_v6(2)];

/// The addresses that stand for the host's name servers.
pub(crate) const DNS_ADDRESSES: [IpAddr; 2] = [IpAddr::V4(DNS_V4), on_link_v6(3)];
pub(crate) const DNS_PORT: u16 = 53;

const fn on_link_v6(host: u16) -> IpAddr {
    IpAddr::V6(Ipv6Addr::new(0xfd74, 0x7572, 0x6e73, 0, 0, 0, 0, host))
}

pub(crate) fn is_guest(address: IpAddr) -> bool {
    GUEST_ADDRESSES.iter().any(|(guest, _)| *guest == address)
}

/// Whether the helper itself has `address` on the link.
pub(crate) fn is_helper(address: IpAddr) -> bool {
    GATEWAYS.contains(&address) || DNS_ADDRESSES.contains(&address)
}
