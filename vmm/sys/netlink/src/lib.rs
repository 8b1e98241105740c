//! Configures network interfaces, through rtnetlink(7).
//!
//! The requests here are encoded by hand, because `netlink-packet-route` is too large for
//! PID 1. The shim sends that crate's messages over the same [`Socket`].
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod socket;

use std::net::IpAddr;
use std::{fs, io};

use socket::NLM_F_ACK;
pub use socket::{Message, Socket, field};

// From linux/netlink.h and linux/if.h.
const NLM_F_CREATE: u16 = 0x400;
const IFF_UP: u32 = 1;
/// From linux/if_addr.h. An IPv6 address is then usable at once.
const IFA_F_NODAD: u8 = 2;
// From linux/if_link.h.
const IFLA_MACVLAN_MODE: u16 = 1;
const MACVLAN_MODE_PASSTHRU: u32 = 8;

/// A MAC address as sysfs and ip(8) write it.
pub fn format_mac(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// The index of the interface with this address.
pub fn find(mac: [u8; 6]) -> Option<u32> {
    for interface in fs::read_dir("/sys/class/net").ok()?.flatten() {
        let read = |name| fs::read_to_string(interface.path().join(name)).unwrap_or_default();
        if read("address").trim_end() == format_mac(mac) {
            return read("ifindex").trim_end().parse().ok();
        }
    }
    None
}

/// A connection to the kernel. Interfaces go by their indices.
pub struct Netlink(Socket);

impl Netlink {
    /// Connects to the caller's network namespace.
    pub fn open() -> io::Result<Self> {
        Socket::open(None).map(Self)
    }

    /// The `struct ifinfomsg` and the attributes of the interface called `name`. Fails with `ENODEV`
    /// if there is none.
    pub fn link(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        let head = vec![0; size_of::<libc::ifinfomsg>()];
        let payload = [head, encode(&[(libc::IFLA_IFNAME, name)])?].concat();
        let mut replies =
            self.0.exchange(&Message { kind: libc::RTM_GETLINK, payload }, NLM_F_ACK)?;
        Ok(replies.pop().ok_or(io::ErrorKind::InvalidData)?.payload)
    }

    /// Does what `ip link set up` does.
    pub fn bring_up(&self, index: u32) -> io::Result<()> {
        // struct ifinfomsg: family and type, index, flags, and the mask of those that change.
        let link = [0, index, IFF_UP, IFF_UP].map(u32::to_ne_bytes);
        self.request(libc::RTM_SETLINK, link.as_flattened(), &[])
    }

    /// The interface's MAC address.
    pub fn mac(&self, index: u32) -> io::Result<[u8; 6]> {
        let payload = [0, index, 0, 0].map(u32::to_ne_bytes).concat();
        let mut replies =
            self.0.exchange(&Message { kind: libc::RTM_GETLINK, payload }, NLM_F_ACK)?;
        let link = replies.pop().ok_or(io::ErrorKind::InvalidData)?.payload;
        let attributes = link.get(size_of::<libc::ifinfomsg>()..).unwrap_or_default();
        field(attribute(attributes, libc::IFLA_ADDRESS).unwrap_or_default(), 0)
    }

    /// Does what `ip link set address` does.
    pub fn set_mac(&self, index: u32, mac: [u8; 6]) -> io::Result<()> {
        let link = [0, index, 0, 0].map(u32::to_ne_bytes);
        self.request(libc::RTM_SETLINK, link.as_flattened(), &[(libc::IFLA_ADDRESS, &mac)])
    }

    /// Makes a macvtap called `name` that takes all the traffic of `lower`, and has its address.
    pub fn add_macvtap(&self, name: &str, lower: u32) -> io::Result<()> {
        let mode = encode(&[(IFLA_MACVLAN_MODE, &MACVLAN_MODE_PASSTHRU.to_ne_bytes())])?;
        let kind = encode(&[(libc::IFLA_INFO_KIND, b"macvtap"), (libc::IFLA_INFO_DATA, &mode)])?;
        let attributes: [(_, &[u8]); 3] = [
            (libc::IFLA_IFNAME, name.as_bytes()),
            (libc::IFLA_LINK, &lower.to_ne_bytes()),
            (libc::IFLA_LINKINFO, &kind),
        ];
        let link = [0, 0, IFF_UP, IFF_UP].map(u32::to_ne_bytes);
        self.request(libc::RTM_NEWLINK, link.as_flattened(), &attributes)
    }

    /// Does what `ip address add` does.
    pub fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        self.change_address(libc::RTM_NEWADDR, index, address, prefix)
    }

    /// Undoes [`Self::add_address`].
    pub fn remove_address(&self, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        self.change_address(libc::RTM_DELADDR, index, address, prefix)
    }

    /// Adds a default route. The one with the lowest `rank` is preferred.
    pub fn add_default_route(&self, index: u32, gateway: IpAddr, rank: u32) -> io::Result<()> {
        self.change_default_route(libc::RTM_NEWROUTE, index, gateway, rank)
    }

    /// Undoes [`Self::add_default_route`].
    pub fn remove_default_route(&self, index: u32, gateway: IpAddr, rank: u32) -> io::Result<()> {
        self.change_default_route(libc::RTM_DELROUTE, index, gateway, rank)
    }

    fn change_address(&self, kind: u16, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        let (family, octets) = split(address);
        // struct ifaddrmsg
        let head = [[family, prefix, IFA_F_NODAD, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()];
        self.request(kind, head.as_flattened(), &[(libc::IFA_LOCAL, &octets)])
    }

    fn change_default_route(
        &self,
        kind: u16,
        index: u32,
        gateway: IpAddr,
        rank: u32,
    ) -> io::Result<()> {
        let (family, octets) = split(gateway);
        // struct rtmsg
        let head = [
            [family, 0, 0, 0],
            [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST],
            [0; 4],
        ];
        let attributes: [(_, &[u8]); 3] = [
            (libc::RTA_GATEWAY, &octets),
            (libc::RTA_OIF, &index.to_ne_bytes()),
            (libc::RTA_PRIORITY, &(100 + rank).to_ne_bytes()),
        ];
        self.request(kind, head.as_flattened(), &attributes)
    }

    fn request(&self, kind: u16, head: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
        let payload = [head, &encode(attributes)?].concat();
        // In a removal, the bit of `NLM_F_CREATE` has other meanings.
        let is_removal = matches!(kind, libc::RTM_DELADDR | libc::RTM_DELROUTE);
        self.0.request(&Message { kind, payload }, if is_removal { 0 } else { NLM_F_CREATE })
    }
}

fn encode(attributes: &[(u16, &[u8])]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (kind, value) in attributes {
        let len = u16::try_from(4 + value.len()).map_err(io::Error::other)?;
        bytes.extend([&len.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

/// The payload of the first of `attributes` that is of the `wanted` kind.
pub fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let len = usize::from(u16::from_ne_bytes(field(attributes, 0).ok()?));
        let kind = i32::from(u16::from_ne_bytes(field(attributes, 2).ok()?)) & libc::NLA_TYPE_MASK;
        let payload = attributes.get(4..len)?;
        if kind == wanted.into() {
            return Some(payload);
        }
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
}

fn split(address: IpAddr) -> (u8, Vec<u8>) {
    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;
    match address {
        IpAddr::V4(address) => (AF_INET, address.octets().into()),
        IpAddr::V6(address) => (AF_INET6, address.octets().into()),
    }
}
