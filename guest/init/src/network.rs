//! Brings the network interfaces up.

use std::net::IpAddr;

use anyhow::{Context, Result};
use turnstile_init::setup::Interface;
use turnstile_netlink::{Netlink, find};

const LOOPBACK: u32 = 1;

pub fn configure(interfaces: &[Interface]) -> Result<()> {
    // A kernel may have no networking at all.
    let _ = set_up(LOOPBACK, &[], &[], 0);
    for (rank, Interface { mac, addresses, gateways }) in (0..).zip(interfaces) {
        let index = find(*mac).context("--net: this kernel has no virtio-net driver")?;
        set_up(index, addresses, gateways, rank).context("--net")?;
    }
    Ok(())
}

/// Configures one interface. The default route of the lowest rank is preferred.
pub fn set_up(
    index: u32,
    addresses: &[(IpAddr, u8)],
    gateways: &[IpAddr],
    rank: u32,
) -> Result<()> {
    let netlink = Netlink::open().context("cannot configure the network")?;
    netlink.bring_up(index).context("cannot bring up the interface")?;
    for &(address, prefix) in addresses {
        netlink
            .add_address(index, address, prefix)
            .context(format!("cannot set ip={address}/{prefix}"))?;
    }
    for &gateway in gateways {
        netlink
            .add_default_route(index, gateway, rank)
            .context(format!("cannot set gateway={gateway}"))?;
    }
    Ok(())
}
