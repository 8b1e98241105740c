//! Routes of every table. They give interfaces by name, since indices differ between kernels.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use libc::{RT_TABLE_LOCAL, RTPROT_KERNEL};
use netlink_packet_core::{DefaultNla, Nla};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHop,
    RouteNextHopFlags, RouteProtocol, RouteVia,
};
use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use super::address::family;
use crate::error::{tolerate, unsupported};
use crate::link::Link;
use crate::netlink::{Message, Netlink};

/// A route. The numbers are those of rtnetlink(7).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Route {
    pub(crate) destination: IpNet,
    source: Option<IpNet>,
    preferred_source: Option<IpAddr>,
    /// An IPv4 black hole has no hop, and a multipath route has several.
    hops: Vec<Hop>,
    table: u32,
    priority: u32,
    kind: u8,
    scope: u8,
    protocol: u8,
    tos: u8,
    /// Each `RTAX_*`, such as the path's MTU, with its value.
    metrics: Vec<(u16, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Hop {
    interface: String,
    gateway: Option<IpAddr>,
    on_link: bool,
    /// The weight, one less than `ip route` shows.
    weight: u8,
}

impl Route {
    /// The route that `ip route add` would make.
    pub(crate) fn new(destination: IpNet, interface: &str, gateway: Option<IpAddr>) -> Self {
        Self {
            destination: destination.trunc(),
            hops: vec![Hop { interface: interface.to_owned(), gateway, on_link: false, weight: 0 }],
            table: libc::RT_TABLE_MAIN.into(),
            kind: libc::RTN_UNICAST,
            scope: if gateway.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK },
            protocol: libc::RTPROT_BOOT,
            ..Self::default()
        }
    }

    pub(crate) fn interfaces(&self) -> impl Iterator<Item = &str> {
        self.hops.iter().map(|hop| hop.interface.as_str())
    }

    /// The key that sorts routes so that they can be added: a gateway must be reachable in a
    /// narrower scope.
    pub(super) fn order(&self) -> (bool, Reverse<u8>) {
        (self.hops.iter().any(|hop| hop.gateway.is_some()), Reverse(self.scope))
    }

    /// Whether the kernel made this route for an address.
    pub(super) fn is_automatic(&self) -> bool {
        self.protocol == RTPROT_KERNEL
    }

    /// Whether every kernel keeps this route by itself.
    fn is_built_in(&self) -> bool {
        let link_local =
            matches!(self.destination.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local());
        let loopback = self.destination.addr().is_loopback();
        self.is_automatic() && (self.table == u32::from(RT_TABLE_LOCAL) || link_local || loopback)
    }

    fn parse(message: &RouteMessage, any: IpAddr, links: &[Link]) -> io::Result<Self> {
        let header = &message.header;
        let net = |address: Option<IpAddr>, len| {
            IpNet::new(address.unwrap_or(any), len).map_err(io::Error::other)
        };
        let mut route = Self {
            destination: net(None, 0)?,
            table: header.table.into(),
            kind: header.kind.into(),
            scope: header.scope.into(),
            protocol: header.protocol.into(),
            tos: header.tos,
            ..Self::default()
        };
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(to) => {
                    route.destination = net(ip(to), header.destination_prefix_length)?
                }
                RouteAttribute::Source(from) => {
                    route.source = Some(net(ip(from), header.source_prefix_length)?)
                }
                RouteAttribute::PrefSource(source) => route.preferred_source = ip(source),
                RouteAttribute::Table(table) => route.table = *table,
                RouteAttribute::Priority(priority) => route.priority = *priority,
                RouteAttribute::Metrics(metrics) => {
                    route.metrics = metrics.iter().map(encode).collect()
                }
                RouteAttribute::Oif(index) => {
                    let on_link = header.flags.contains(RouteFlags::Onlink);
                    route
                        .hops
                        .push(Hop { on_link, ..Hop::parse(*index, &message.attributes, links)? });
                }
                RouteAttribute::MultiPath(hops) => {
                    for hop in hops {
                        route.hops.push(Hop {
                            on_link: hop.flags.contains(RouteNextHopFlags::Onlink),
                            weight: hop.hops,
                            ..Hop::parse(hop.interface_index, &hop.attributes, links)?
                        });
                    }
                }
                _ => {}
            }
        }
        Ok(route)
    }

    fn message(&self, links: &[Link]) -> io::Result<RouteMessage> {
        let mut message = RouteMessage::default();
        let RouteMessage { header, attributes, .. } = &mut message;
        header.address_family = family(self.destination.addr());
        header.destination_prefix_length = self.destination.prefix_len();
        header.source_prefix_length = self.source.map_or(0, |source| source.prefix_len());
        header.kind = self.kind.into();
        header.scope = self.scope.into();
        header.protocol = self.protocol.into();
        header.tos = self.tos;
        attributes.push(RouteAttribute::Destination(self.destination.addr().into()));
        attributes.push(RouteAttribute::Table(self.table));
        attributes.push(RouteAttribute::Priority(self.priority));
        attributes.extend(self.source.map(|source| RouteAttribute::Source(source.addr().into())));
        attributes.extend(self.preferred_source.map(|ip| RouteAttribute::PrefSource(ip.into())));
        if !self.metrics.is_empty() {
            let decode = |(kind, value)| RouteMetric::Other(DefaultNla::new(kind, value));
            attributes
                .push(RouteAttribute::Metrics(self.metrics.iter().cloned().map(decode).collect()));
        }
        let hops = self.hops.iter().map(|hop| hop.message(header.address_family, links));
        match &mut hops.collect::<io::Result<Vec<_>>>()?[..] {
            [] => {}
            [hop] => {
                header.flags.set(RouteFlags::Onlink, self.hops[0].on_link);
                attributes.push(RouteAttribute::Oif(hop.interface_index));
                attributes.append(&mut hop.attributes);
            }
            hops => attributes.push(RouteAttribute::MultiPath(hops.to_vec())),
        }
        Ok(message)
    }
}

impl Hop {
    fn parse(index: u32, attributes: &[RouteAttribute], links: &[Link]) -> io::Result<Self> {
        let link = links.iter().find(|link| link.index == index).ok_or_else(interfaces_changed)?;
        let mut gateway = None;
        for attribute in attributes {
            match attribute {
                RouteAttribute::Gateway(address) => gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet6(address)) => gateway = Some((*address).into()),
                RouteAttribute::Encap(_) => {
                    return Err(unsupported(format_args!(
                        "an encapsulating route on {}",
                        link.name
                    )));
                }
                _ => {}
            }
        }
        Ok(Self { interface: link.name.clone(), gateway, on_link: false, weight: 0 })
    }

    fn message(&self, route_family: AddressFamily, links: &[Link]) -> io::Result<RouteNextHop> {
        let link = links.iter().find(|link| link.name == self.interface);
        let mut hop = RouteNextHop::default();
        hop.interface_index = link.ok_or_else(interfaces_changed)?.index;
        hop.hops = self.weight;
        hop.flags.set(RouteNextHopFlags::Onlink, self.on_link);
        hop.attributes.extend(self.gateway.map(|gateway| {
            if family(gateway) == route_family {
                RouteAttribute::Gateway(gateway.into())
            } else {
                RouteAttribute::Via(gateway.into())
            }
        }));
        Ok(hop)
    }
}

impl Netlink {
    /// Lists the routes, but for those that a kernel keeps or learns by itself.
    pub(crate) fn routes(&self, links: &[Link]) -> io::Result<Vec<Route>> {
        self.parse_routes(links)?.into_iter().collect()
    }

    /// Lists those of the [routes](Self::routes) that a plan could have, and that use only `links`.
    pub(super) fn plain_routes(&self, links: &[Link]) -> io::Result<Vec<Route>> {
        Ok(self.parse_routes(links)?.into_iter().flatten().collect())
    }

    fn parse_routes(&self, links: &[Link]) -> io::Result<Vec<io::Result<Route>>> {
        let mut routes = Vec::new();
        for reply in self.dump(Message::GetRoute(RouteMessage::default())).context("list routes")? {
            let Message::NewRoute(message) = reply else { continue };
            let header = &message.header;
            let any = match header.address_family {
                AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
                AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
                _ => continue,
            };
            if !header.flags.contains(RouteFlags::Cloned) && header.protocol != RouteProtocol::Ra {
                routes.push(Route::parse(&message, any, links));
            }
        }
        routes.retain(|route| !route.as_ref().is_ok_and(Route::is_built_in));
        Ok(routes)
    }

    pub(crate) fn add_route(&self, route: &Route, links: &[Link]) -> io::Result<()> {
        self.append(Message::NewRoute(route.message(links)?))
            .context(format_args!("add the route to {}", route.destination))?;
        Ok(())
    }

    pub(super) fn delete_route(&self, route: &Route, links: &[Link]) -> io::Result<()> {
        tolerate(&[libc::ESRCH], self.change(Message::DelRoute(route.message(links)?)))
            .context(format_args!("delete the route to {}", route.destination))?;
        Ok(())
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

fn encode(metric: &RouteMetric) -> (u16, Vec<u8>) {
    let mut value = vec![0; metric.value_len()];
    metric.emit_value(&mut value);
    (metric.kind(), value)
}

fn interfaces_changed() -> io::Error {
    io::Error::other("a route's interface came or went meanwhile")
}
