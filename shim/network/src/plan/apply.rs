//! The guest's half: makes its network look like the pod's.

use std::io;

use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use turnstile_netlink::format_mac;
use turnstile_sys::Context;

use super::{Interface, LOOPBACK_INDEX, Plan, Route};
use crate::link::Link;
use crate::netlink::Netlink;

impl Plan {
    /// Sets all this up in the caller's network namespace, and brings `lo` up. A call may be
    /// repeated.
    ///
    /// Interfaces are found by their MACs. If one is missing, this fails with
    /// [`NotFound`](io::ErrorKind::NotFound) before it changes anything, so the caller can wait for
    /// a driver and try again.
    pub fn apply(&self) -> io::Result<()> {
        let netlink = &Netlink::open()?;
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
        for rule in &self.rules {
            netlink.add_rule(rule)?;
        }
        Ok(())
    }

    fn find_interfaces(&self, mut links: Vec<Link>) -> io::Result<Vec<(&Interface, Link)>> {
        let mut found = Vec::new();
        for interface in &self.interfaces {
            match links.iter().position(|link| link.mac == Some(interface.mac)) {
                Some(position) => found.push((interface, links.remove(position))),
                None if interface.optional => {}
                None => {
                    let mac = format_mac(interface.mac);
                    let message = format!("no interface has the MAC of {}, {mac}", interface.name);
                    return Err(io::Error::new(io::ErrorKind::NotFound, message));
                }
            }
        }
        Ok(found)
    }

    fn set_routes(&self, netlink: &Netlink, interfaces: &[&str]) -> io::Result<()> {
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
        for route in self.routes.iter().filter(is_ours) {
            if !present.contains(route) {
                netlink.add_route(route, &links)?;
            }
        }
        Ok(())
    }
}

impl Interface {
    fn configure(&self, netlink: &Netlink, index: u32) -> io::Result<()> {
        netlink
            .set_link(index, LinkAttribute::Mtu(self.mtu))
            .context(format_args!("set an MTU of {}", self.mtu))?;
        self.sysctls.apply()?;
        netlink.set_link_flag(index, LinkFlags::Noarp, !self.arp)?;
        netlink.set_link_flag(index, LinkFlags::Up, self.up)?;
        for address in &self.addresses {
            netlink.add_address(index, address)?;
        }
        for neighbour in &self.neighbours {
            netlink.add_neighbour(index, neighbour)?;
        }
        Ok(())
    }
}

/// Renames the interfaces by way of spare names, since two interfaces may each have the other's.
fn rename(netlink: &Netlink, found: &[(&Interface, Link)]) -> io::Result<()> {
    let misnamed = || found.iter().filter(|(interface, link)| interface.name != link.name);
    for (_, link) in misnamed() {
        // Before Linux 6.2, only an interface that is down can be renamed.
        netlink.set_link_flag(link.index, LinkFlags::Up, false)?;
        netlink.set_link(link.index, LinkAttribute::IfName(format!("spare{}", link.index)))?;
    }
    for (interface, link) in misnamed() {
        netlink
            .set_link(link.index, LinkAttribute::IfName(interface.name.clone()))
            .context(format_args!("rename {} to {}", link.name, interface.name))?;
    }
    Ok(())
}
