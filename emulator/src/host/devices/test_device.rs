//! One device for each case that passthrough must handle.

use std::io;

use super::sysfs;
use super::topology::Topology;

/// The test devices take the buses from 1 to this.
pub(super) const BUSES: u8 = 7;

/// A PCI function of an emulated host that has [`test_devices`](super::Devices::test_devices).
///
/// Each is bound to vfio-pci, can be reset and has its own IOMMU group, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TestDevice {
    /// An e1000e, with MSI-X and INTx. Its link leads only to [`Self::NIC_PEER`].
    Nic,
    /// An NVMe controller with the serial number `first`, in one group with the next.
    FirstOfPair,
    /// An NVMe controller with the serial number `second`.
    SecondOfPair,
    /// An ivshmem device, which no driver claims. BAR 0 is smaller than a page. BAR 2 is 64-bit and
    /// prefetchable, and holds 4 MiB of memory.
    Memory,
    /// An NVMe controller whose BAR 0 has registers, the MSI-X table at 0x2000, its pending bits at
    /// 0x4000, and then goes on to 0x8000.
    TableInsideBar,
    /// An NVMe controller that has the SR-IOV and ARI capabilities, and no namespace.
    PhysicalFunction,
    /// An AHCI controller with one disk, for MSI. QEMU's e1000e fails its driver's test of that.
    Sata,
    /// QEMU's `edu` device, which cannot be reset and which no driver claims.
    Unresettable,
    /// An NVMe controller in one group with the next.
    BesideHostDriver,
    /// An NVMe controller that the host's driver keeps.
    WithHostDriver,
}

impl TestDevice {
    /// The emulated host's own interface at the other end of the link of [`Self::Nic`].
    pub const NIC_PEER: &str = "eth0";

    /// The device's PCI address on the emulated host.
    pub const fn address(self) -> &'static str {
        match self {
            Self::Nic => "0000:01:00.0",
            Self::FirstOfPair => "0000:02:00.0",
            Self::SecondOfPair => "0000:02:00.1",
            Self::Memory => "0000:03:00.0",
            Self::TableInsideBar => "0000:04:00.0",
            Self::BesideHostDriver => "0000:05:00.0",
            Self::WithHostDriver => "0000:05:00.1",
            Self::PhysicalFunction => "0000:06:00.0",
            Self::Sata => "0000:07:00.0",
            Self::Unresettable => "0000:00:1e.0",
        }
    }
}

/// Adds [`TestDevice::Nic`] on bus 1, and the interface at the other end of its link.
pub(super) fn attach_nic(topology: &mut Topology) {
    topology.emulator.modules(&["virtio_net"]).qemu_args([
        "-netdev",
        "hubport,id=nic,hubid=0",
        "-netdev",
        "hubport,id=peer,hubid=0",
    ]);
    topology.add_bus(1, &["e1000e,netdev=nic,romfile="]);
    topology.add("virtio-net-pci,netdev=peer,romfile=,addr=17.0");
}

pub(super) fn attach_all(topology: &mut Topology) -> io::Result<()> {
    attach_nic(topology);
    topology.emulator.qemu_args(["-object", "memory-backend-ram,id=bar,size=4M"]);
    let mut nvme = |name| {
        topology.add_drive(name).map(|()| format!("nvme,serial={name},drive={name},max_ioqpairs=2"))
    };
    let first = nvme("first")?;
    let second = nvme("second")?;
    let inside = nvme("inside")?;
    let beside = nvme("beside")?;
    let kept = nvme("kept")?;

    topology.add_bus(2, &[&first, &second]);
    topology.add_bus(3, &["ivshmem-plain,memdev=bar"]);
    // A table of more than one page takes the BAR past a power of two.
    topology.add_bus(4, &[&format!("{inside},msix_qsize=300")]);
    topology.add_bus(5, &[&beside, &kept]);
    topology.add("nvme-subsys,id=physical");
    let sr_iov = "sriov_max_vfs=1,sriov_vq_flexible=2,sriov_vi_flexible=1";
    topology.add_bus(6, &[&format!("nvme,serial=physical,subsys=physical,{sr_iov}")]);
    topology.add_bus(7, &["ich9-ahci,id=ahci"]);
    topology.add_drive("sata")?;
    topology.add("ide-hd,bus=ahci.0,drive=sata");
    // Behind a port it could be reset with its bus.
    topology.add("edu,addr=1e.0");
    Ok(())
}

pub(super) fn set_up_all() -> io::Result<()> {
    use TestDevice::*;
    let nvme = [FirstOfPair, SecondOfPair, TableInsideBar, PhysicalFunction, BesideHostDriver];
    for device in [Nic, Memory, Sata, Unresettable].into_iter().chain(nvme) {
        sysfs::bind_to_vfio(device.address())?;
    }
    Ok(())
}
