//! Carries taps to the emulated host. Each becomes an interface there, with a macvtap on top.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use serde::{Deserialize, Serialize};
use turnstile_emulator::Emulator;
use turnstile_netlink::{self as netlink, Netlink};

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
        let tap = tap.try_clone_to_owned()?;
        let address = netlink::format_mac(mac);
        let netdev = format!("tap,id=net{index},fd={}", tap.as_raw_fd());
        let nic = format!("virtio-net-pci,netdev=net{index},mac={address},host_mtu={mtu},romfile=");
        emulator.qemu_args(["-netdev", &netdev, "-device", &nic]).qemu_descriptor(tap);
        // IPv6 would make the emulated host send packets under the guest's address.
        emulator.modules(&["virtio_net", "macvtap"]).kernel_parameter("ipv6.disable=1");
        Ok(Self { name: format!("macvtap{index}"), mac })
    }

    /// On the emulated host, makes the macvtap on that interface.
    pub fn import(&self) -> io::Result<()> {
        let netlink = Netlink::open()?;
        let lower = netlink::find(self.mac).ok_or(io::ErrorKind::NotFound)?;
        netlink.bring_up(lower)?;
        netlink.add_macvtap(&self.name, lower)
    }
}
