//! Tells the frames for the service from those for the tap.

use std::net::Ipv4Addr;

/// How many of a frame's first bytes [`route`] needs.
pub const ROUTE_LEN: usize = 64;

const ETHERTYPE_OFFSET: usize = 12;
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
const VLAN_TAGS: [[u8; 2]; 2] = [[0x81, 0x00], [0x88, 0xa8]];
const VLAN_TAG_LEN: usize = 4;

// The offsets of the address that a packet is for.
const IPV4_DESTINATION: usize = 16;
const ARP_TARGET: usize = 24;

/// Where a frame from the guest belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The frame is for the host's network.
    Tap {
        /// The verdict holds for as long as this many of the frame's first bytes stay the same.
        inspected: usize,
    },
    /// The frame is for the service's address.
    Service,
    /// The frame ends before its destination, or has more VLAN tags than any network uses.
    Unknown,
}

/// Looks at up to [`ROUTE_LEN`] bytes of `frame`. `address` is the service's.
pub fn route(frame: &[u8], address: Ipv4Addr) -> Route {
    try_route(&frame[..frame.len().min(ROUTE_LEN)], address).unwrap_or(Route::Unknown)
}

fn try_route(head: &[u8], address: Ipv4Addr) -> Option<Route> {
    // Linux strips any number of tags of VLAN 0, and takes the frame as if it had had none.
    let mut offset = ETHERTYPE_OFFSET;
    while VLAN_TAGS.contains(&field(head, offset)?) {
        offset += VLAN_TAG_LEN;
    }
    let payload = offset + size_of::<u16>();
    let destination = match field(head, offset)? {
        IPV4 => payload + IPV4_DESTINATION,
        ARP => payload + ARP_TARGET,
        _ => return Some(Route::Tap { inspected: payload }),
    };
    if field(head, destination)? == address.octets() {
        Some(Route::Service)
    } else {
        Some(Route::Tap { inspected: destination + size_of::<Ipv4Addr>() })
    }
}

fn field<const N: usize>(head: &[u8], offset: usize) -> Option<[u8; N]> {
    head.get(offset..)?.first_chunk().copied()
}
