//! The guest's half: makes its network look like the pod's.

use std::io;

use netlink_packet_route::link::{LinkAttribute, LinkFlags};

use super::{Interface, LOOPBACK_INDEX, Plan, Route};
use crate::context::Context;
use crate::link::Link;
use crate::netlink::Netlink;

impl Plan {
    /// Sets all this up in the caller's network namespace, and brings `lo` up. It may be repeated.
    ///
    /// Interfaces are found by their MACs. If one is missing, this fails with
    /// [`NotFound`](io::ErrorKind::NotFound) before it changes anything, so the caller can wait for
    /// a driver and try again.
    pub fn apply(&self) -> io::Result<()> {
        let netlink = &mut Netlink::open()?;
        let found = self.find_interfaces(netlink.links()?)?;
        rename(netlink, &found)?;
        self.sysctls.apply()?;
        self.loopback_sysctls.apply()?;
        netlink.set_link_flag(LOOPBACK_INDEX, LinkFlags::Up, true).context("bring lo up")?;
        for address in &self.loopback_addresses {
            netlink.add_address(LOOPBACK_INDEX, address)?;
        }
        for (interface, link) in &found {
            interface
                .configure(netlink, link.index)
                .context(format_args!("set up {}", interface.name))?;
        }
        let names: Vec<_> = found.iter().map(|(interface, _)| interface.name.as_str()).collect();
        self.set_routes(netlink, &names)?;
        self.rules.iter().try_for_each(|rule| netlink.add_rule(rule))
    }

    fn find_interfaces(&self, mut links: Vec<Link>) -> io::Result<Vec<(&Interface, Link)>> {
        let mut found = Vec::new();
        for interface in &self.interfaces {
            match links.iter().position(|link| link.mac == Some(interface.mac)) {
                Some(position) => found.push((interface, links.remove(position))),
                None if interface.optional => {}
                None => {
                    let mac = interface.mac.map(|byte| format!("{byte:02x}")).join(":");
                    let message = format!("no interface has the MAC of {}, {mac}", interface.name);
                    return Err(io::Error::new(io::ErrorKind::NotFound, message));
                }
            }
        }
        Ok(found)
    }

    fn set_routes(&self, netlink: &mut Netlink, interfaces: &[&str]) -> io::Result<()> {
        let links = netlink.links()?;
        let present = netlink.routes(&links)?;
        let is_ours = |route: &&Route| {
            route.interfaces().all(|name| name == "lo" || interfaces.contains(&name))
        };
        // Each address came with a route to its subnet, which plug-ins such as ptp take away.
        for route in present.iter().filter(is_ours) {
            if route.is_automatic() && !self.routes.contains(route) {
                netlink.delete_route(route, &links)?;
            }
        }
        let missing = self.routes.iter().filter(is_ours).filter(|route| !present.contains(route));
        missing.into_iter().try_for_each(|route| netlink.add_route(route, &links))
    }
}

impl Interface {
    fn configure(&self, netlink: &mut Netlink, index: u32) -> io::Result<()> {
        netlink
            .set_link(index, LinkAttribute::Mtu(self.mtu))
            .context(format_args!("set an MTU of {}", self.mtu))?;
        self.sysctls.apply()?;
        netlink.set_link_flag(index, LinkFlags::Noarp, !self.arp)?;
        netlink.set_link_flag(index, LinkFlags::Up, self.up)?;
        self.addresses.iter().try_for_each(|address| netlink.add_address(index, address))?;
        self.neighbours.iter().try_for_each(|neighbour| netlink.add_neighbour(index, neighbour))
    }
}

/// Goes by way of spare names, since two interfaces may each have the other's.
fn rename(netlink: &mut Netlink, found: &[(&Interface, Link)]) -> io::Result<()> {
    let misnamed = || found.iter().filter(|(interface, link)| interface.name != link.name);
    for (_, link) in misnamed() {
        // Before Linux 6.2, only an interface that is down can be renamed.
        netlink.set_link_flag(link.index, LinkFlags::Up, false)?;
        netlink.set_link(link.index, LinkAttribute::IfName(format!("spare{}", link.index)))?;
    }
    misnamed().try_for_each(|(interface, link)| {
        netlink
            .set_link(link.index, LinkAttribute::IfName(interface.name.clone()))
            .context(format_args!("rename {} to {}", link.name, interface.name))
    })
}
