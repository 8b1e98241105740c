//! Brings the network interfaces up, and changes them for a clone.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use anyhow::{Context, Result};
use turnstile_init::setup::{Interface, Setup};
use turnstile_netlink::{Netlink, find, format_mac};

const LOOPBACK: u32 = 1;
const LINK_LOCAL_PREFIX: u8 = 64;

/// The host's interfaces in its order, each with its index and the settings that it was given.
pub struct Interfaces(Vec<(u32, Interface)>);

pub fn configure(setup: &Setup) -> Result<Interfaces> {
    // A kernel may have no networking at all.
    let _ = set_up(LOOPBACK, &[], &[], 0);
    let mut configured = Vec::new();
    for (rank, interface) in (0..).zip(&setup.interfaces) {
        let index = find(interface.mac).context("--net: this kernel has no virtio-net driver")?;
        let Interface { mut addresses, mut gateways, mac } = interface.clone();
        // The user has not asked for the IPv6 address of `--net user`, so a kernel may do without.
        if setup.user_network.as_ref().is_some_and(|network| network.mac == mac)
            && !Path::new("/proc/net/if_inet6").exists()
        {
            addresses.retain(|(address, _)| address.is_ipv4());
            gateways.retain(IpAddr::is_ipv4);
        }
        set_up(index, &addresses, &gateways, rank).context("--net")?;
        configured.push((index, interface.clone()));
    }
    Ok(Interfaces(configured))
}

/// Configures one interface. The default route of the lowest rank is preferred.
pub fn set_up(
    index: u32,
    addresses: &[(IpAddr, u8)],
    gateways: &[IpAddr],
    rank: u32,
) -> Result<()> {
    let netlink = open()?;
    netlink.bring_up(index).context("cannot bring up the interface")?;
    add_addresses(&netlink, index, addresses)?;
    add_gateways(&netlink, index, gateways, rank)
}

impl Interfaces {
    /// Replaces the settings that differ from `wanted`, and leaves what the guest has set itself.
    pub fn change_to(&mut self, wanted: &[Interface]) -> Result<()> {
        for (rank, ((index, old), new)) in (0..).zip(self.0.iter_mut().zip(wanted)) {
            let netlink = open()?;
            if old.mac == new.mac {
                // This fails if the guest has moved the interface out of reach.
                let _ = forget_neighbours(&netlink, *index);
            } else {
                change_mac(&netlink, *index, old.mac, new.mac)
                    .with_context(|| format!("cannot set mac={}", format_mac(new.mac)))?;
                old.mac = new.mac;
            }
            if old != new {
                let changed = change_ip(&netlink, *index, old, new, rank);
                // After a failure too, so that a later change removes the part that was set.
                let previous = std::mem::replace(old, new.clone());
                if changed.is_err() {
                    old.addresses.extend(previous.addresses);
                    old.gateways.extend(previous.gateways);
                }
                changed?;
            }
        }
        Ok(())
    }
}

fn open() -> Result<Netlink> {
    Netlink::open().context("cannot configure the network")
}

fn add_addresses(netlink: &Netlink, index: u32, addresses: &[(IpAddr, u8)]) -> Result<()> {
    for &(address, prefix) in addresses {
        netlink
            .add_address(index, address, prefix)
            .context(format!("cannot set ip={address}/{prefix}"))?;
    }
    Ok(())
}

fn add_gateways(netlink: &Netlink, index: u32, gateways: &[IpAddr], rank: u32) -> Result<()> {
    for &gateway in gateways {
        netlink
            .add_default_route(index, gateway, rank)
            .context(format!("cannot set gateway={gateway}"))?;
    }
    Ok(())
}

/// Another tap has another MAC address, and Linux would send to the old one for half a minute. It
/// empties an interface's cache of neighbours whenever the interface's own address is set.
fn forget_neighbours(netlink: &Netlink, index: u32) -> io::Result<()> {
    netlink.set_mac(index, netlink.mac(index)?)
}

/// The interface stays up, so that it keeps its routes. Linux then makes no new link-local address.
fn change_mac(netlink: &Netlink, index: u32, old: [u8; 6], new: [u8; 6]) -> io::Result<()> {
    netlink.set_mac(index, new)?;
    // This fails where the guest has no IPv6, or makes such addresses in another way.
    if netlink.remove_address(index, link_local(old), LINK_LOCAL_PREFIX).is_ok() {
        netlink.add_address(index, link_local(new), LINK_LOCAL_PREFIX)?;
    }
    Ok(())
}

fn change_ip(
    netlink: &Netlink,
    index: u32,
    old: &Interface,
    new: &Interface,
    rank: u32,
) -> Result<()> {
    // A removal fails if the guest has been quicker.
    for &gateway in &old.gateways {
        let _ = netlink.remove_default_route(index, gateway, rank);
    }
    if old.addresses != new.addresses {
        for &(address, prefix) in &old.addresses {
            let _ = netlink.remove_address(index, address, prefix);
        }
        add_addresses(netlink, index, &new.addresses)?;
    }
    add_gateways(netlink, index, &new.gateways, rank)
}

/// RFC 4291, appendix A.
fn link_local([a, b, c, d, e, f]: [u8; 6]) -> IpAddr {
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]).into()
}
