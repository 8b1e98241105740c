//! The configuration of the host's PCI functions that a guest drives itself.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use turnstile_init::setup;

use super::ip::IpConfig;

/// A PCI function that is bound to vfio-pci, for the guest's own driver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct PciDevice {
    pub(crate) address: String,
    pub(crate) ip: IpConfig,
    pub(crate) timeout: Duration,
    pub(crate) needs_reset: bool,
}

/// What a guest's devices can reach by DMA, if it has DAX or pmem. DMA to anything else is dropped
/// without a word, so a direct read from such a device into a mapped file would lose data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DmaMap {
    /// The guest's RAM.
    Ram,
    /// The guest's pmem too, all of which is read in and pinned for that. DAX windows cannot be.
    RamAndPmem,
}

/// Which of the work of passthrough is kept off the path of a VM's start. By default all is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct FastStart {
    pub(crate) open: bool,
    pub(crate) memory: bool,
    pub(crate) probe: bool,
}

/// All that a VM's configuration says of passthrough.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassthroughConfig {
    pub devices: Vec<PciDevice>,
    pub dma_map: Option<DmaMap>,
    pub fast_start: FastStart,
    pub pool: Option<PathBuf>,
}

impl PciDevice {
    /// The function at `01:00.1`, at `0000:01:00.1`, or at a path in sysfs.
    pub fn new(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            ip: IpConfig::default(),
            timeout: Duration::from_secs(30),
            needs_reset: true,
        }
    }

    /// Has Turnstile's PID 1 give the device's interface an address, with a prefix of this many bits.
    pub fn address(mut self, address: impl Into<IpAddr>, prefix: u8) -> Self {
        self.ip.addresses.push((address.into(), prefix));
        self
    }

    /// Has Turnstile's PID 1 add a default route through the device.
    pub fn gateway(mut self, gateway: impl Into<IpAddr>) -> Self {
        self.ip.gateways.push(gateway.into());
        self
    }

    /// How long PID 1 waits for the guest's driver to make a disk or an interface of it. The default
    /// is 30 seconds. With zero it neither loads a driver nor waits, which suits one that is in user
    /// space or needs firmware from the root.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether the device is refused if it cannot be reset, as it is by default. Such a device shows each
    /// guest what the last one left.
    pub fn needs_reset(self, needs_reset: bool) -> Self {
        Self { needs_reset, ..self }
    }

    /// What PID 1 is told of the device.
    pub(crate) fn for_pid_1(&self, slot: usize, name: String) -> setup::Device {
        let IpConfig { addresses, gateways } = self.ip.clone();
        setup::Device { slot, name, addresses, gateways, timeout: self.timeout }
    }
}

impl FastStart {
    /// Leaves all of the work on the path of the start. The other methods take parts off it.
    pub fn none() -> Self {
        Self { open: false, memory: false, probe: false }
    }

    /// Opens and resets the devices while the guest boots.
    pub fn open(self, open: bool) -> Self {
        Self { open, ..self }
    }

    /// Takes memory that the pool has zeroed and mapped, or else does that while the guest boots.
    pub fn memory(self, memory: bool) -> Self {
        Self { memory, ..self }
    }

    /// Keeps the devices from the kernel's own boot, and has Turnstile's PID 1 start their drivers
    /// while it mounts the root.
    pub fn probe(self, probe: bool) -> Self {
        Self { probe, ..self }
    }
}

impl Default for FastStart {
    fn default() -> Self {
        Self { open: true, memory: true, probe: true }
    }
}
