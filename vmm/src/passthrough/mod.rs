//! Devices of the host's that a guest drives itself.
//!
//! `claim` takes them while the VM is prepared, from the `pool` if it has them. `attach` then opens
//! them and maps the guest's memory for them, beside the guest's boot. `late` does both for a guest
//! that is running.

mod attach;
mod claim;
mod late;
mod memlock;
#[doc(hidden)]
pub mod pool;
mod reach;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use attach::{Attached, Socket};
pub(crate) use claim::Claim;
pub(crate) use late::{Late, Opened, Tenure};
use serde::{Deserialize, Serialize};
use turnstile_init::setup;

/// A PCI function that is bound to vfio-pci, for the guest's own driver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct PciDevice {
    pub(crate) address: String,
    addresses: Vec<(IpAddr, u8)>,
    gateways: Vec<IpAddr>,
    timeout: Duration,
    needs_reset: bool,
}

/// What a guest's devices can reach by DMA, if it has DAX or pmem. DMA to anything else is dropped
/// without a word, so a direct read from such a device into a mapped file would lose data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DmaMap {
    /// Its RAM.
    Ram,
    /// Its pmem too, all of which is read in and pinned for that. DAX windows cannot be.
    RamAndPmem,
}

/// Which of the work of passthrough is kept off the path of a VM's start. By default all is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct FastStart {
    open: bool,
    memory: bool,
    probe: bool,
}

/// All that a VM's configuration says of passthrough.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub devices: Vec<PciDevice>,
    pub dma_map: Option<DmaMap>,
    pub fast_start: FastStart,
    pub pool: Option<PathBuf>,
}

impl PciDevice {
    /// The one at `01:00.1`, at `0000:01:00.1`, or at a path in sysfs.
    pub fn new(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            addresses: Vec::new(),
            gateways: Vec::new(),
            timeout: Duration::from_secs(30),
            needs_reset: true,
        }
    }

    /// Has Turnstile's PID 1 give its network interface an address, with a prefix of this many bits.
    pub fn address(mut self, address: impl Into<IpAddr>, prefix: u8) -> Self {
        self.addresses.push((address.into(), prefix));
        self
    }

    /// Has Turnstile's PID 1 add a default route through it.
    pub fn gateway(mut self, gateway: impl Into<IpAddr>) -> Self {
        self.gateways.push(gateway.into());
        self
    }

    /// How long PID 1 waits for the guest's driver to make a disk or an interface of it. The default
    /// is 30 seconds. With zero it neither loads a driver nor waits, which suits one that is in user
    /// space or needs firmware from the root.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether it is refused if it cannot be reset, as it is by default. Such a device shows each
    /// guest what the last one left.
    pub fn needs_reset(self, needs_reset: bool) -> Self {
        Self { needs_reset, ..self }
    }

    /// What PID 1 is told of it.
    pub(crate) fn for_pid_1(&self, slot: usize, name: String) -> setup::Device {
        let (addresses, gateways) = (self.addresses.clone(), self.gateways.clone());
        setup::Device { slot, name, addresses, gateways, timeout: self.timeout }
    }
}

impl FastStart {
    /// None of it, to which the other methods add.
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
