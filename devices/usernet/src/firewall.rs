//! Decides what the guest may reach. Only a [`Destination`] from here can open a socket for it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use ipnet::IpNet;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, sockopt};

use crate::addresses::{DNS_ADDRESSES, DNS_PORT, GATEWAYS};
use crate::allow::{Allow, has_destinations, v4, v6};
use crate::flow::{FlowKey, Protocol};
use crate::poller::{Poller, Token};

/// The ranges that are not public, after IANA's special-purpose registries. A range comes before
/// any that holds it.
const CLOSED: [IpNet; 24] = [
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10), // Carrier-grade NAT
    v4([127, 0, 0, 0], 8),
    v4([168, 63, 129, 16], 32), // Azure's host agent, which is as private as a link-local service
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),   // Protocol assignments
    v4([192, 0, 2, 0], 24),   // Documentation
    v4([192, 88, 99, 0], 24), // 6to4 relays
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),   // Benchmarks
    v4([198, 51, 100, 0], 24), // Documentation
    v4([203, 0, 113, 0], 24),  // Documentation
    v4([240, 0, 0, 0], 4),
    v6([0x2001, 0, 0], 23),     // Protocol assignments, with Teredo
    v6([0x2001, 0xdb8, 0], 32), // Documentation
    v6([0x3fff, 0, 0], 20),     // Documentation
    v6([0xfc00, 0, 0], 7),      // Unique local
    v6([0xfe80, 0, 0], 10),     // Link-local
    v6([0xfec0, 0, 0], 10),     // Site-local
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
    // All else outside 2000::/3, with the IPv4-compatible addresses.
    v6([0, 0, 0], 3),
    v6([0x4000, 0, 0], 2),
    v6([0x8000, 0, 0], 1),
];

const NAT64: IpNet = v6([0x64, 0xff9b, 0], 96);
const SIX_TO_FOUR: IpNet = v6([0x2002, 0, 0], 16);

/// How long a name server may be silent before the next one is tried.
pub(crate) const FAILOVER_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Firewall {
    rules: Vec<Allow>,
    name_servers: Vec<SocketAddr>,
    /// An IPv4 socket that never sends, through which the kernel is asked about addresses.
    probe: OwnedFd,
}

/// An address on the host's side that a flow may use.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    protocol: Protocol,
    address: SocketAddr,
}

impl Firewall {
    pub fn new(rules: Vec<Allow>, name_servers: Vec<SocketAddr>) -> io::Result<Self> {
        log::debug!("DNS goes to {name_servers:?}");
        Ok(Self { rules, name_servers, probe: open(Protocol::Udp, Ipv4Addr::UNSPECIFIED.into())? })
    }

    /// Where a new flow leads, in the order in which to try. A forbidden flow leads nowhere.
    pub fn destinations(&self, key: &FlowKey) -> Vec<Destination> {
        let to = |address| Destination { protocol: key.protocol, address };
        if is_dns(key) {
            return self.name_servers.iter().copied().map(to).collect();
        }
        let port = if key.protocol == Protocol::Ping { None } else { Some(key.remote.port()) };
        let is_own = |address| self.is_own(address);
        let check = Check { rules: &self.rules, port, is_own: &is_own };
        match check.resolve(key.remote.ip()) {
            Some(address) => vec![to(SocketAddr::new(address, key.remote.port()))],
            None => Vec::new(),
        }
    }

    /// Whether the host has `address` now. If the kernel cannot say, the address counts as the host's.
    fn is_own(&self, address: IpAddr) -> bool {
        match address {
            // Unlike `bind`, this option takes only a local address even with `ip_nonlocal_bind`.
            IpAddr::V4(address) => {
                sockopt::set_ip_multicast_if(&self.probe, &address) != Err(Errno::ADDRNOTAVAIL)
            }
            // The source for a local address is that address (RFC 6724, 5). Nothing is sent.
            IpAddr::V6(_) => match open(Protocol::Udp, address).map(UdpSocket::from) {
                Ok(socket) if socket.connect((address, DNS_PORT)).is_err() => false,
                Ok(socket) => !socket.local_addr().is_ok_and(|source| source.ip() != address),
                Err(errno) => errno != Errno::AFNOSUPPORT,
            },
        }
    }
}

pub(crate) fn is_dns(key: &FlowKey) -> bool {
    key.remote.port() == DNS_PORT && DNS_ADDRESSES.contains(&key.remote.ip())
}

/// The rules, as they apply to one port. A ping has none.
struct Check<'a> {
    rules: &'a [Allow],
    port: Option<u16>,
    is_own: &'a dyn Fn(IpAddr) -> bool,
}

impl Check<'_> {
    /// The host's address for the guest's `address`, if that is open.
    fn resolve(&self, address: IpAddr) -> Option<IpAddr> {
        let (meant, is_open) = if GATEWAYS.contains(&address) {
            let loopback: IpAddr = match address {
                IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            };
            // A rule for a private network that happens to hold the gateway does not mean this.
            (loopback, self.is_open(loopback) || self.has_rule(address, Some(address.into())))
        } else {
            (address, !DNS_ADDRESSES.contains(&address) && self.is_open(address))
        };
        is_open.then_some(meant)
    }

    fn is_open(&self, address: IpAddr) -> bool {
        let inner = embedded_v4(address);
        let meant = inner.unwrap_or(address);
        if !has_destinations(meant.into()) {
            return false;
        }
        if let Some(range) = CLOSED.iter().find(|range| range.contains(&meant)) {
            return self.has_rule(meant, Some(*range));
        }
        // What the host serves on a public address may count on a firewall that only outsiders pass.
        let is_foreign_or_named =
            |it: IpAddr| self.has_rule(it, Some(it.into())) || !(self.is_own)(it);
        (self.rules.is_empty() || self.has_rule(address, None) || self.has_rule(meant, None))
            && is_foreign_or_named(address)
            && inner.is_none_or(is_foreign_or_named)
    }

    /// Whether a rule covers `address`, and lies inside `bounds` if there are any.
    fn has_rule(&self, address: IpAddr, bounds: Option<IpNet>) -> bool {
        self.rules.iter().any(|rule| {
            rule.range.contains(&address)
                && (rule.port.is_none() || rule.port == self.port)
                && bounds.is_none_or(|bounds| bounds.contains(&rule.range))
        })
    }
}

/// The IPv4 address to which a translator or a relay would take packets for `address`.
fn embedded_v4(address: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(v6) = address else { return None };
    let [_, _, a, b, c, d, .., w, x, y, z] = v6.octets();
    if NAT64.contains(&address) {
        Some([w, x, y, z].into())
    } else if SIX_TO_FOUR.contains(&address) {
        Some([a, b, c, d].into())
    } else {
        None
    }
}

impl Destination {
    /// Opens a socket that does not block, begins to connect it, and has `poller` report its edges.
    pub fn connect(&self, poller: &Poller, token: Token) -> io::Result<OwnedFd> {
        let socket = open(self.protocol, self.address.ip())?;
        match rustix::net::connect(&socket, &self.address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(errno.into()),
        }
        let events = if self.protocol == Protocol::Tcp { STREAM_EVENTS } else { DATAGRAM_EVENTS };
        poller.add(&socket, token, events)?;
        Ok(socket)
    }
}

const DATAGRAM_EVENTS: EventFlags = EventFlags::IN.union(EventFlags::ET);
pub(crate) const STREAM_EVENTS: EventFlags =
    DATAGRAM_EVENTS.union(EventFlags::OUT).union(EventFlags::RDHUP).union(EventFlags::PRI);

fn open(protocol: Protocol, peer: IpAddr) -> rustix::io::Result<OwnedFd> {
    let (family, icmp) = match peer {
        IpAddr::V4(_) => (AddressFamily::INET, ipproto::ICMP),
        IpAddr::V6(_) => (AddressFamily::INET6, ipproto::ICMPV6),
    };
    let (kind, protocol) = match protocol {
        Protocol::Tcp => (SocketType::STREAM, None),
        Protocol::Udp => (SocketType::DGRAM, None),
        Protocol::Ping => (SocketType::DGRAM, Some(icmp)),
    };
    rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: &str = "11.0.0.1";
    const PUBLIC: &str = "11.0.0.2 2a00::2 64:ff9b::11.0.0.2 2002:b00:2::1";
    const NOT_PUBLIC: &str = "0.0.0.0 0.1.2.3 10.0.2.2 10.0.2.3 10.1.0.1 100.64.0.1 127.0.0.1 \
        169.254.7.7 172.31.0.1 192.168.0.1 198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255 11.0.0.1 \
        :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:10.1.0.1 ::ffff:0:a01:1 64:ff9b::10.1.0.1 \
        64:ff9b::0.0.0.0 64:ff9b::11.0.0.1 64:ff9b:1::1 2002:7f00:1::1 2002:a01:1::1 2001::1 \
        fd00::1 fd74:7572:6e73::2 fe80::1 fec0::1 ff02::1";

    /// Where those of `addresses` lead that `rules` leave open. No packet is sent.
    fn reached(rules: &str, port: Option<u16>, addresses: &str) -> String {
        let rules: Vec<Allow> = rules.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let check = Check { rules: &rules, port, is_own: &|address| address.to_string() == OWN };
        let open = addresses.split_whitespace().filter_map(|it| check.resolve(it.parse().unwrap()));
        open.map(|address| address.to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn neither_the_default_nor_a_wide_rule_opens_a_closed_range() {
        for rules in ["", "0.0.0.0/0 ::/0", "8.0.0.0/5 ::/0 64:ff9b::/96 2002::/16"] {
            assert_eq!(reached(rules, Some(80), NOT_PUBLIC), "");
            assert_eq!(reached(rules, Some(80), PUBLIC).split(' ').count(), 4);
        }
    }

    #[test]
    fn rules_open_only_what_they_name() {
        let all = format!("{PUBLIC} {NOT_PUBLIC}");
        for (rules, open) in [
            ("10.0.0.0/8", "10.1.0.1 64:ff9b::a01:1 2002:a01:1::1"),
            ("10.0.2.2", "127.0.0.1"),
            ("127.0.0.1:80", "127.0.0.1 127.0.0.1 2002:7f00:1::1"),
            ("127.0.0.1:81", ""),
            ("[::1]:80", "::1 ::1"),
            ("fc00::/7", "fd00::1"),
            ("11.0.0.1", "11.0.0.1 64:ff9b::b00:1"),
            ("2a00::/16", "2a00::2"),
        ] {
            assert_eq!(reached(rules, Some(80), &all), open, "{rules}");
        }
    }

    #[test]
    fn a_rule_with_a_port_opens_no_ping() {
        assert_eq!(reached("10.1.0.1:80 10.1.0.2", None, "10.1.0.1 10.1.0.2"), "10.1.0.2");
    }
}
