//! Carries taps and the user network to the emulated host. Each becomes an interface there, with a macvtap on top.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};
use turnstile_emulator::Emulator;
use turnstile_netlink::{self as netlink, Netlink};
use turnstile_usernet::{Framing, GUEST_MAC, MTU, Network, Options};

use crate::failure::Failure;

#[derive(Serialize, Deserialize)]
pub(super) struct Macvtap {
    pub name: String,
    /// The guest's own address, which the interface below takes and is found by.
    mac: [u8; 6],
}

impl Macvtap {
    /// Gives the emulated host an interface on `tap`.
    pub fn export(
        index: usize,
        (tap, mac, mtu): (BorrowedFd<'_>, [u8; 6], u16),
        emulator: &mut Emulator,
    ) -> io::Result<Self> {
        Ok(Self::attach(index, "tap", tap.try_clone_to_owned()?, mac, mtu, emulator))
    }

    /// Starts a user network, and gives the emulated host an interface on it.
    pub fn export_user(
        index: usize,
        options: &Options,
        emulator: &mut Emulator,
    ) -> Result<(Self, Network), Failure> {
        let (network, link) = Network::start(options, Framing::Ethernet)
            .map_err(|error| Failure::host("start --net user", error))?;
        Ok((Self::attach(index, "socket", link, GUEST_MAC, MTU, emulator), network))
    }

    /// `backend` is QEMU's name for the kind of `link`.
    fn attach(
        index: usize,
        backend: &str,
        link: OwnedFd,
        mac: [u8; 6],
        mtu: u16,
        emulator: &mut Emulator,
    ) -> Self {
        let address = netlink::format_mac(mac);
        let netdev = format!("{backend},id=net{index},fd={}", link.as_raw_fd());
        let nic = format!("virtio-net-pci,netdev=net{index},mac={address},host_mtu={mtu},romfile=");
        emulator.qemu_args(["-netdev", &netdev, "-device", &nic]).qemu_descriptor(link);
        // IPv6 would make the emulated host send packets under the guest's address.
        emulator.modules(&["virtio_net", "macvtap"]).kernel_parameter("ipv6.disable=1");
        Self { name: name_of(index), mac }
    }

    /// On the emulated host, makes the macvtap on that interface.
    pub fn import(&self) -> io::Result<()> {
        let netlink = Netlink::open()?;
        let lower = netlink::find(self.mac).ok_or(io::ErrorKind::NotFound)?;
        netlink.bring_up(lower)?;
        netlink.add_macvtap(&self.name, lower)
    }
}

fn name_of(index: usize) -> String {
    format!("macvtap{index}")
}
