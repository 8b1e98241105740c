//! NVMe controllers with SR-IOV, whose virtual functions work once they have queues and interrupts.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use turnstile_sys::Context;

use super::sysfs;
use super::topology::Topology;
use crate::supervisor::poll_for;

/// The functions of one slot, less the physical one.
const MAX_VFS: u8 = 7;
/// Queues for each virtual function, and as many interrupts: one for administration, two for I/O.
const QUEUES: u8 = 3;
/// Only a hang should reach this, even on a busy machine.
const PROBE_TIMEOUT: Duration = Duration::from_mins(3);

/// `_IOWR('N', 0x41, struct nvme_passthru_cmd)`, from `linux/nvme_ioctl.h`.
const NVME_IOCTL_ADMIN_CMD: libc::Ioctl = 0xc048_4e41;
/// The opcode of Virtualization Management, and what it can do, as the low half of its dword 10.
const VIRTUALIZATION_MANAGEMENT: u32 = 0x1c;
const ASSIGN_QUEUES: u32 = 0x008;
const ASSIGN_INTERRUPTS: u32 = 0x108;
const BRING_ONLINE: u32 = 0x009;

/// A physical function, alone on its bus, and one namespace that its virtual functions share.
#[derive(Debug, PartialEq)]
pub(super) struct Controller {
    bus: u8,
    vfs: u8,
}

impl Controller {
    pub fn enough_for(vfs: u8, first_bus: u8) -> impl Iterator<Item = Self> {
        (0..vfs.div_ceil(MAX_VFS)).map(move |index| Self {
            bus: first_bus + index,
            vfs: MAX_VFS.min(vfs - index * MAX_VFS),
        })
    }

    pub fn attach(&self, topology: &mut Topology) -> io::Result<()> {
        let Self { bus, vfs } = *self;
        let flexible = vfs * QUEUES;
        let controller = format!(
            "nvme,id=pf{bus},serial=pf{bus},subsys=subsystem{bus},sriov_max_vfs={vfs},\
             sriov_vq_flexible={flexible},sriov_vi_flexible={flexible}"
        );
        topology.add(&format!("nvme-subsys,id=subsystem{bus}"));
        topology.add_bus(bus, &[&controller]);
        topology.add_drive(&format!("namespace{bus}"))?;
        topology.add(&format!("nvme-ns,bus=pf{bus},drive=namespace{bus},shared=on"));
        Ok(())
    }

    /// Creates the virtual functions, binds them to vfio-pci and returns their addresses.
    pub fn set_up(&self) -> io::Result<Vec<String>> {
        let physical = self.address(0);
        let admin = open_when_live(&physical)?;
        sysfs::write(&physical, "sriov_drivers_autoprobe", "0")?;
        sysfs::write(&physical, "sriov_numvfs", &self.vfs.to_string())?;
        let mut addresses = Vec::new();
        for vf in 1..=self.vfs {
            let address = self.address(vf);
            for (action, count) in
                [(ASSIGN_QUEUES, QUEUES), (ASSIGN_INTERRUPTS, QUEUES), (BRING_ONLINE, 0)]
            {
                manage(&admin, vf, action, count).context(format!("bring {address} online"))?;
            }
            sysfs::bind_to_vfio(&address)?;
            addresses.push(address);
        }
        Ok(addresses)
    }

    fn address(&self, function: u8) -> String {
        format!("0000:{:02x}:00.{function}", self.bus)
    }
}

/// Opens a controller's character device. The kernel probes controllers in the background.
fn open_when_live(address: &str) -> io::Result<File> {
    let live = || {
        let entry = fs::read_dir(sysfs::path(address).join("nvme")).ok()?.next()?.ok()?;
        let state = fs::read_to_string(entry.path().join("state")).ok()?;
        if state == "live\n" { Some(Path::new("/dev").join(entry.file_name())) } else { None }
    };
    let device = poll_for(PROBE_TIMEOUT, live).ok_or(io::Error::from(io::ErrorKind::TimedOut));
    Ok(device.and_then(File::open).context(format!("open the NVMe controller {address}"))?)
}

/// QEMU numbers the secondary controllers as it does their virtual functions.
fn manage(admin: &File, vf: u8, action: u32, count: u8) -> io::Result<()> {
    // `struct nvme_passthru_cmd` is the command's 16 dwords, then a timeout and the result.
    let mut command = [0_u32; 18];
    command[0] = VIRTUALIZATION_MANAGEMENT;
    command[10] = u32::from(vf) << 16 | action;
    command[11] = count.into();
    // SAFETY: the request reads and writes the 72 bytes of `command`, which points to no buffer.
    match unsafe { libc::ioctl(admin.as_raw_fd(), NVME_IOCTL_ADMIN_CMD, &raw mut command) } {
        0 => Ok(()),
        ..0 => Err(io::Error::last_os_error()),
        status => Err(io::Error::other(format!("NVMe status {status:#x}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controllers_are_filled_in_turn() {
        let controllers: Vec<_> =
            Controller::enough_for(16, 3).map(|it| (it.bus, it.vfs)).collect();
        assert_eq!(controllers, [(3, 7), (4, 7), (5, 2)]);
        assert_eq!(Controller::enough_for(0, 1).count(), 0);
        assert_eq!(Controller::enough_for(255, 1).last(), Some(Controller { bus: 37, vfs: 3 }));
    }
}
