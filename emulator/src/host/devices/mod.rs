//! PCI devices of the emulated host that guests can be given, behind an IOMMU.

mod nvme;
mod sysfs;
mod test_device;
mod topology;

use std::{env, io};

use serde::{Deserialize, Serialize};

use crate::Emulator;
pub use test_device::TestDevice;
use topology::Topology;

/// Holds the addresses of the virtual functions, with spaces between them.
pub(crate) const VFS_VARIABLE: &str = "TURNSTILE_LAB_VFS";

/// The IOMMU is narrower than the processor's 40 bits, as on many real machines.
const IOMMU: &str = "intel-iommu,intremap=on,aw-bits=39";

/// The devices that an emulated host has for passthrough. With none, it has no IOMMU either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Devices {
    /// The number of NVMe virtual functions. Up to seven share a controller and its namespace.
    pub virtual_functions: u8,
    /// Whether it has every [`TestDevice`].
    pub test_devices: bool,
    /// Whether it has [`TestDevice::Nic`] even without the other test devices.
    pub nic: bool,
}

impl Devices {
    /// Builds the devices into the machine.
    pub(crate) fn attach(self, emulator: &mut Emulator) -> io::Result<()> {
        if self == Self::default() {
            return Ok(());
        }
        emulator.qemu_args(["-device", IOMMU]).kernel_parameter("intel_iommu=on");
        emulator.modules(&["nvme", "vfio_pci", "vfio_iommu_type1"]);
        let mut topology = Topology { emulator };
        if self.test_devices {
            test_device::attach_all(&mut topology)?;
        } else if self.nic {
            test_device::attach_nic(&mut topology);
        }
        for controller in self.controllers() {
            controller.attach(&mut topology)?;
        }
        Ok(())
    }

    /// On the emulated host, hands the devices to vfio-pci. Returns the virtual functions.
    pub(crate) fn set_up(self) -> io::Result<Vec<String>> {
        if self.test_devices {
            test_device::set_up_all()?;
        } else if self.nic {
            sysfs::bind_to_vfio(TestDevice::Nic.address())?;
        }
        let mut addresses = Vec::new();
        for controller in self.controllers() {
            addresses.extend(controller.set_up()?);
        }
        Ok(addresses)
    }

    fn controllers(self) -> impl Iterator<Item = nvme::Controller> {
        let first_bus = 1 + if self.test_devices { test_device::BUSES } else { self.nic.into() };
        nvme::Controller::enough_for(self.virtual_functions, first_bus)
    }
}

/// The addresses of the NVMe virtual functions of the emulated host that this runs on.
pub fn virtual_functions() -> Vec<String> {
    let addresses = env::var(VFS_VARIABLE).unwrap_or_default();
    addresses.split_whitespace().map(str::to_owned).collect()
}
