//! A namespace's settings, in a form that another kernel can take.

mod address;
mod apply;
mod neighbour;
mod route;
mod rule;
mod sysctl;

use std::io;

use netlink_packet_route::link::{InfoKind, LinkFlags};
use serde::{Deserialize, Serialize};

pub(crate) use self::address::Address;
use self::neighbour::Neighbour;
pub(crate) use self::route::Route;
use self::rule::Rule;
pub(crate) use self::sysctl::SysctlReader;
use self::sysctl::Sysctls;
use crate::error::unsupported;
use crate::link::Link;
use crate::netlink::Netlink;
use crate::{pci, tap};

/// The index of `lo` in every namespace.
pub(crate) const LOOPBACK_INDEX: u32 = 1;

/// A pod's interfaces, addresses, neighbours, routes, routing rules and sysctls.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    interfaces: Vec<Interface>,
    loopback_addresses: Vec<Address>,
    /// Each route comes after those that reach its gateways.
    routes: Vec<Route>,
    rules: Vec<Rule>,
    sysctls: Sysctls,
    loopback_sysctls: Sysctls,
    /// Whether the guest must leave some local ports to Docker's DNS server.
    reserves_host_ports: bool,
    /// The plan that the guest has already, if this is an update.
    previous: Option<Box<Plan>>,
    /// The interfaces that a previous plan had, and whose taps are gone.
    gone: Vec<Interface>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Interface {
    name: String,
    mac: [u8; 6],
    mtu: u32,
    up: bool,
    /// Whether ARP is on. An ipvlan in L3 mode has it off.
    arp: bool,
    /// Whether this stands for a virtual function that is no NIC, and so may be absent in the guest.
    optional: bool,
    addresses: Vec<Address>,
    neighbours: Vec<Neighbour>,
    sysctls: Sysctls,
}

/// The links that can become interfaces of the guest, each with its MAC.
pub(crate) fn carried(links: &[Link]) -> impl Iterator<Item = (&Link, [u8; 6])> {
    links
        .iter()
        .filter(|link| !link.is_port && tap::served_by(link).is_none())
        .filter_map(|link| Some((link, link.mac?)))
}

impl Plan {
    /// Reads all but the sysctls, for the `chosen` ones of the links that can be carried.
    pub(crate) fn read(
        netlink: &Netlink,
        links: &[Link],
        chosen: &[(&Link, [u8; 6])],
        reserves_host_ports: bool,
    ) -> io::Result<Self> {
        if let Some(vrf) = links.iter().find(|link| link.kind == Some(InfoKind::Vrf)) {
            return Err(unsupported(format_args!("the VRF {}", vrf.name)));
        }
        let mut interfaces = Vec::new();
        for &(link, mac) in chosen {
            let mut addresses = netlink.addresses(link.index)?;
            addresses.retain(|address| !address.is_derived_from(mac));
            interfaces.push(Interface {
                name: link.name.clone(),
                mac,
                mtu: link.mtu,
                up: link.is_up(),
                arp: !link.flags.contains(LinkFlags::Noarp),
                optional: link.virtual_function().is_some_and(pci::lacks_network),
                addresses,
                neighbours: netlink.permanent_neighbours(link.index)?,
                sysctls: Sysctls::default(),
            });
        }

        let mut loopback_addresses = netlink.addresses(LOOPBACK_INDEX)?;
        loopback_addresses.retain(|address| !address.local.addr().is_loopback());

        let mut routes = netlink.routes(links)?;
        routes.sort_by_key(Route::order);
        let is_waiting = |name: &str| {
            carried(links).any(|(link, _)| link.name == name)
                && !chosen.iter().any(|(link, _)| link.name == name)
        };
        routes.retain(|route| !route.interfaces().any(is_waiting));
        let is_carried = |name| name == "lo" || interfaces.iter().any(|known| known.name == name);
        if let Some(name) =
            routes.iter().flat_map(Route::interfaces).find(|name| !is_carried(*name))
        {
            return Err(unsupported(format_args!("{name}, which has routes but is not Ethernet,")));
        }
        Ok(Self {
            interfaces,
            loopback_addresses,
            routes,
            rules: netlink.rules()?,
            reserves_host_ports,
            ..Self::default()
        })
    }

    pub(crate) fn with_sysctls(mut self, sysctls: &Sysctls) -> Self {
        self.sysctls = sysctls.of(None);
        self.loopback_sysctls = sysctls.of(Some("lo"));
        for interface in &mut self.interfaces {
            interface.sysctls = sysctls.of(Some(&interface.name));
        }
        self
    }

    /// Notes that the guest loses this interface, so that one just like it counts as new.
    pub(crate) fn forget(&mut self, name: &str) {
        self.gone.extend(self.interfaces.extract_if(.., |interface| interface.name == name));
        self.routes.retain(|route| route.interfaces().all(|interface| interface != name));
    }

    /// This plan, for a guest that has `previous`.
    pub(crate) fn after(&self, previous: Self) -> Self {
        Self { previous: Some(Box::new(previous)), ..self.clone() }
    }
}
