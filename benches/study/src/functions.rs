//! The PCI functions that the stack `vfio` passes through.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};
use turnstile_devices::vfio::Address;
use turnstile_emulator::{TestDevice, is_emulated_host, virtual_functions};

use crate::network::{Link, Namespace};
use crate::results::Skip;
use crate::settings::Settings;

/// The length of the prefix of the NICs' network.
pub const PREFIX: u8 = 16;

/// The emulated host's address on the link of its NIC, from the range for benchmarks (RFC 2544).
const EMULATED_HOST: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

/// How the base class of network controllers starts in sysfs.
const NETWORK_CLASS: &str = "0x02";

const NO_NIC: &str = "it takes a NIC as a --device, and --device-host; or on the emulated host a \
                      --kernel that has the driver e1000e";

#[derive(Default)]
pub struct Functions {
    pub drives: Vec<String>,
    pub nics: Vec<String>,
    /// The host's own address on the network of the NICs.
    pub host_address: Option<Ipv4Addr>,
}

impl Functions {
    /// The user's functions, or else those of the emulated host, whose NIC gets its link.
    pub fn find(settings: &Settings) -> Result<Self> {
        if !settings.devices.is_empty() || !is_emulated_host() {
            let (nics, drives) = settings.devices.iter().cloned().partition(|it| is_nic(it));
            return Ok(Self { drives, nics, host_address: settings.device_host });
        }
        let mut functions = Self { drives: virtual_functions(), ..Self::default() };
        if Path::new("/sys/class/net").join(TestDevice::NIC_PEER).exists() {
            Namespace::current()?.bring_up(TestDevice::NIC_PEER, EMULATED_HOST, PREFIX)?;
            functions.nics.push(TestDevice::Nic.address().into());
            functions.host_address = Some(EMULATED_HOST);
        }
        Ok(functions)
    }

    pub fn is_empty(&self) -> bool {
        self.drives.is_empty() && self.nics.is_empty()
    }

    /// The link of the guest that has the NIC `number`.
    pub fn link(&self, number: u16) -> Result<Link> {
        let addresses = self.host_address.zip(self.guest_address(number));
        let (host, guest) = addresses.context(Skip(NO_NIC.into()))?;
        Link::of_nic(number, host, guest)
    }

    /// The address of the guest that has the NIC `number`.
    pub fn guest_address(&self, number: u16) -> Option<Ipv4Addr> {
        let host = self.host_address?.to_bits();
        Some(Ipv4Addr::from_bits(host.wrapping_add(u32::from(number) + 1)))
    }
}

/// A function that cannot be found counts as a drive, so that writing to it takes a confirmation.
pub fn is_nic(address: &str) -> bool {
    let Ok(address) = address.parse::<Address>() else { return false };
    fs::read_to_string(address.sysfs().join("class")).is_ok_and(|it| it.starts_with(NETWORK_CLASS))
}
