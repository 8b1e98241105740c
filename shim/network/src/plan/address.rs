//! An interface's IPv4 and IPv6 addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage,
};
use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use crate::error::tolerate;
use crate::netlink::{Message, Netlink};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) local: IpNet,
    peer: Option<IpAddr>,
    broadcast: Option<Ipv4Addr>,
    scope: u8,
    no_prefix_route: bool,
}

impl Address {
    pub(crate) fn new(local: IpNet) -> Self {
        let broadcast = match local {
            // The two longest prefixes have none (RFC 3021).
            IpNet::V4(subnet) if subnet.prefix_len() < 31 => Some(subnet.broadcast()),
            _ => None,
        };
        Self { local, broadcast, ..Self::default() }
    }

    /// Whether this is the link-local address that any kernel makes from this MAC (RFC 4291, 2.5.1).
    /// Leaving that out lets a guest without IPv6 run a pod without.
    pub(super) fn is_derived_from(&self, [a, b, c, d, e, f]: [u8; 6]) -> bool {
        let derived = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f];
        self.local.addr() == IpAddr::from(derived)
    }

    fn message(&self, index: u32) -> AddressMessage {
        let local = self.local.addr();
        let mut flags = AddressFlags::empty();
        // The address is the pod's already, and would be of no use for the second that detection
        // takes.
        flags.set(AddressFlags::Nodad, local.is_ipv6());
        flags.set(AddressFlags::Noprefixroute, self.no_prefix_route);

        let mut message = AddressMessage::default();
        message.header.family = family(local);
        message.header.prefix_len = self.local.prefix_len();
        message.header.scope = self.scope.into();
        message.header.index = index;
        message.attributes = vec![
            AddressAttribute::Local(local),
            AddressAttribute::Address(self.peer.unwrap_or(local)),
            AddressAttribute::Flags(flags),
        ];
        message.attributes.extend(self.broadcast.map(AddressAttribute::Broadcast));
        message
    }

    fn parse(message: AddressMessage) -> Option<Self> {
        let header = message.header;
        let mut address = Self { scope: header.scope.into(), ..Self::default() };
        let mut local = None;
        let mut remote = None;
        for attribute in message.attributes {
            match attribute {
                AddressAttribute::Local(ip) => local = Some(ip),
                AddressAttribute::Address(ip) => remote = Some(ip),
                AddressAttribute::Broadcast(ip) => address.broadcast = Some(ip),
                AddressAttribute::Flags(flags) => {
                    address.no_prefix_route = flags.contains(AddressFlags::Noprefixroute);
                }
                _ => {}
            }
        }
        // IPv6 gives `IFA_LOCAL` only if there is a peer.
        let local = local.or(remote)?;
        address.local = IpNet::new(local, header.prefix_len).ok()?;
        address.peer = remote.filter(|remote| *remote != local);
        // A router's advertisement gave the addresses that expire, and the guest will hear its own.
        if local.is_ipv6() && !header.flags.contains(AddressHeaderFlags::Permanent) {
            return None;
        }
        Some(address)
    }
}

impl Netlink {
    /// Lists a link's addresses in the order of their adding, which decides the preference among
    /// them.
    pub(crate) fn addresses(&self, index: u32) -> io::Result<Vec<Address>> {
        let request = Message::GetAddress(AddressMessage::default());
        let mut addresses = Vec::new();
        for reply in self.dump(request).context("list addresses")? {
            if let Message::NewAddress(reply) = reply
                && reply.header.index == index
            {
                addresses.extend(Address::parse(reply));
            }
        }
        // IPv4 comes first, and IPv6 lists the newest first.
        let ipv4_count = addresses.partition_point(|address| address.local.addr().is_ipv4());
        addresses[ipv4_count..].reverse();
        Ok(addresses)
    }

    pub(crate) fn add_address(&self, index: u32, address: &Address) -> io::Result<()> {
        self.create_or_replace(Message::NewAddress(address.message(index)))
            .context(format_args!("add the address {}", address.local))?;
        Ok(())
    }

    pub(super) fn delete_address(&self, index: u32, address: &Address) -> io::Result<()> {
        tolerate(&[libc::EADDRNOTAVAIL], self.change(Message::DelAddress(address.message(index))))
            .context(format_args!("delete the address {}", address.local))?;
        Ok(())
    }
}

pub(super) fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
