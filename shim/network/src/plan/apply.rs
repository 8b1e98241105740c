//! The guest's half: makes its network look like the pod's.
//!
//! A plan is applied as its difference from the previous one, which for the first is empty.

use std::io;

use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use turnstile_netlink::format_mac;
use turnstile_sys::Context;

use super::{Address, Interface, LOOPBACK_INDEX, Plan, Route};
use crate::error::tolerate;
use crate::link::Link;
use crate::netlink::Netlink;
use crate::resolver;

/// Starts the name of a link whose interface has left the pod, until the link is unplugged.
const GONE_PREFIX: &str = "tsgone";

/// An interface of the plan, and the guest's link for it.
struct Found<'a> {
    interface: &'a Interface,
    /// The interface as the previous plan had it.
    old: Option<&'a Interface>,
    link: Link,
}

impl Plan {
    /// Sets all this up in the caller's network namespace, and brings `lo` up. A call may be
    /// repeated. A plan from an [`Update`](crate::Update) changes only what has changed on the host
    /// since the plan before it, and leaves alone what the pod has set up itself.
    ///
    /// Interfaces are found by their MACs. If a new one is missing, this fails with
    /// [`NotFound`](io::ErrorKind::NotFound) before it changes anything, so the caller can wait for
    /// a driver and try again.
    pub fn apply(&self) -> io::Result<()> {
        let netlink = &Netlink::open()?;
        let empty = Self::default();
        let old = self.previous.as_deref().unwrap_or(&empty);
        let mut links = netlink.links()?;
        links.retain(|link| !link.name.starts_with(GONE_PREFIX));
        let gone: Vec<_> = links.extract_if(.., |link| self.has_lost(old, link)).collect();
        let found = self.find_interfaces(old, links)?;

        for link in gone {
            // Its routes must go, and the next interface may want its name.
            tolerate(&[libc::ENODEV], set_aside(netlink, &link, GONE_PREFIX))
                .context(format_args!("take {} down", link.name))?;
        }
        rename(netlink, &found)?;
        let links = links_by_planned_name(netlink, &found)?;
        let routes_before = netlink.plain_routes(&links)?;
        for rule in missing_from(&self.rules, &old.rules) {
            netlink.delete_rule(rule)?;
        }
        for route in missing_from(&self.routes, &old.routes) {
            if routes_before.contains(route) {
                netlink.delete_route(route, &links)?;
            }
        }

        self.sysctls.apply(&old.sysctls)?;
        self.loopback_sysctls.apply(&old.loopback_sysctls)?;
        if self.reserves_host_ports && !old.reserves_host_ports {
            resolver::reserve_host_ports().context("reserve the ports of Docker's DNS server")?;
        }
        if self.previous.is_none() {
            netlink.set_link_flag(LOOPBACK_INDEX, LinkFlags::Up, true).context("bring lo up")?;
        }
        set_addresses(netlink, LOOPBACK_INDEX, &old.loopback_addresses, &self.loopback_addresses)?;
        for one in &found {
            one.configure(netlink).context(format_args!("set up {}", one.interface.name))?;
        }
        self.set_routes(netlink, old, &found, &links, &routes_before)?;
        for rule in missing_from(&old.rules, &self.rules) {
            netlink.add_rule(rule)?;
        }
        Ok(())
    }

    /// Whether `link` served an interface that has left the pod, and cannot be its successor.
    fn has_lost(&self, old: &Self, link: &Link) -> bool {
        old.gone.iter().any(|interface| interface.is(link))
            && !self.interfaces.iter().any(|interface| interface.is(link))
    }

    fn find_interfaces<'a>(
        &'a self,
        old: &'a Self,
        mut links: Vec<Link>,
    ) -> io::Result<Vec<Found<'a>>> {
        let mut wanted = Vec::new();
        for interface in &self.interfaces {
            let is_same = |old: &&Interface| old.name == interface.name && old.mac == interface.mac;
            wanted.push((interface, old.interfaces.iter().find(is_same)));
        }
        // The known ones choose first, since a new one may share a MAC with them.
        wanted.sort_by_key(|(_, old)| old.is_none());
        let mut found = Vec::new();
        for (interface, old) in wanted {
            let by_mac = links.iter().position(|link| link.mac == Some(interface.mac));
            let position = match old {
                None => by_mac,
                // The pod may have changed its name or its MAC, or moved it away.
                Some(_) => {
                    let by_both = links.iter().position(|link| interface.is(link));
                    let by_name = links.iter().position(|link| link.name == interface.name);
                    by_both.or(by_mac).or(by_name.filter(|at| !self.has_mac_of(&links[*at])))
                }
            };
            match position {
                Some(position) => {
                    found.push(Found { interface, old, link: links.remove(position) });
                }
                None if interface.optional || old.is_some() => {}
                None => {
                    let mac = format_mac(interface.mac);
                    let message = format!("no interface has the MAC of {}, {mac}", interface.name);
                    return Err(io::Error::new(io::ErrorKind::NotFound, message));
                }
            }
        }
        Ok(found)
    }

    fn has_mac_of(&self, link: &Link) -> bool {
        self.interfaces.iter().any(|interface| link.mac == Some(interface.mac))
    }

    fn set_routes(
        &self,
        netlink: &Netlink,
        old: &Self,
        found: &[Found<'_>],
        links: &[Link],
        before: &[Route],
    ) -> io::Result<()> {
        let present = netlink.plain_routes(links)?;
        let named = |name: &str| found.iter().find(|one| one.interface.name == name);
        let is_ours =
            |route: &&Route| route.interfaces().all(|name| name == "lo" || named(name).is_some());
        // Each address came with a route to its subnet, which plug-ins such as ptp take away.
        for route in missing_from(&self.routes, &present).filter(is_ours) {
            let came_now = route.interfaces().all(|name| match named(name) {
                Some(one) => one.has_new_address_for(route),
                None => self.previous.is_none(),
            });
            if route.is_automatic() && came_now {
                netlink.delete_route(route, links)?;
            }
        }
        for route in missing_from(&present, &self.routes).filter(is_ours) {
            // A route that the pod has deleted stays away. One that went with an address returns.
            if !old.routes.contains(route) || before.contains(route) {
                netlink.add_route(route, links)?;
            }
        }
        Ok(())
    }
}

impl Interface {
    fn is(&self, link: &Link) -> bool {
        link.name == self.name && link.mac == Some(self.mac)
    }
}

impl Found<'_> {
    fn configure(&self, netlink: &Netlink) -> io::Result<()> {
        let Self { interface: new, old, link } = self;
        let index = link.index;
        if old.is_none_or(|old| old.mtu != new.mtu) {
            netlink
                .set_link(index, LinkAttribute::Mtu(new.mtu))
                .context(format_args!("set an MTU of {}", new.mtu))?;
        }
        let empty = Interface::default();
        let before = old.unwrap_or(&empty);
        new.sysctls.apply(&before.sysctls)?;
        if old.is_none_or(|old| old.arp != new.arp) {
            netlink.set_link_flag(index, LinkFlags::Noarp, !new.arp)?;
        }
        if old.is_none_or(|old| old.up != new.up) {
            netlink.set_link_flag(index, LinkFlags::Up, new.up)?;
        }
        set_addresses(netlink, index, &before.addresses, &new.addresses)?;
        for neighbour in missing_from(&new.neighbours, &before.neighbours) {
            netlink.delete_neighbour(index, neighbour)?;
        }
        for neighbour in missing_from(&before.neighbours, &new.neighbours) {
            netlink.add_neighbour(index, neighbour)?;
        }
        Ok(())
    }

    fn has_new_address_for(&self, route: &Route) -> bool {
        let Some(old) = self.old else { return true };
        // An address gets its route only once the link is up.
        let routed: &[Address] = if old.up { &old.addresses } else { &[] };
        missing_from(routed, &self.interface.addresses)
            .any(|address| address.local.trunc() == route.destination)
    }
}

/// The `items` that `list` lacks.
fn missing_from<'a, T: PartialEq>(list: &'a [T], items: &'a [T]) -> impl Iterator<Item = &'a T> {
    items.iter().filter(|item| !list.contains(item))
}

fn set_addresses(
    netlink: &Netlink,
    index: u32,
    old: &[Address],
    new: &[Address],
) -> io::Result<()> {
    // An IPv4 address takes the later ones of its subnet with it, so those are added again.
    let mut at_risk = Vec::new();
    for address in missing_from(new, old) {
        at_risk.extend(netlink.addresses(index)?);
        netlink.delete_address(index, address)?;
    }
    for address in new {
        if !old.contains(address) || at_risk.contains(address) {
            netlink.add_address(index, address)?;
        }
    }
    Ok(())
}

/// Lists the links under the names that the plan's routes use, whatever the pod calls them.
fn links_by_planned_name(netlink: &Netlink, found: &[Found<'_>]) -> io::Result<Vec<Link>> {
    let mut links = netlink.links()?;
    links.retain(|link| link.index == LOOPBACK_INDEX);
    for one in found {
        let mut link = one.link.clone();
        link.name.clone_from(&one.interface.name);
        links.push(link);
    }
    Ok(links)
}

/// Renames new interfaces by way of spare names, since two may each have the other's.
fn rename(netlink: &Netlink, found: &[Found<'_>]) -> io::Result<()> {
    let misnamed =
        || found.iter().filter(|one| one.old.is_none() && one.interface.name != one.link.name);
    for Found { link, .. } in misnamed() {
        set_aside(netlink, link, "spare")?;
    }
    for Found { interface, link, .. } in misnamed() {
        netlink
            .set_link(link.index, LinkAttribute::IfName(interface.name.clone()))
            .context(format_args!("rename {} to {}", link.name, interface.name))?;
    }
    Ok(())
}

fn set_aside(netlink: &Netlink, link: &Link, prefix: &str) -> io::Result<()> {
    // Before Linux 6.2, only an interface that is down can be renamed.
    netlink.set_link_flag(link.index, LinkFlags::Up, false)?;
    netlink.set_link(link.index, LinkAttribute::IfName(format!("{prefix}{}", link.index)))
}
