//! One IOMMU group, made ready for a VM.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use turnstile_devices::GuestRam;
use turnstile_devices::vfio::{Address, Device, Error, Group, HostDevice, Interface};
use turnstile_sys::descriptors;
use turnstile_sys::threads::Threads;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::wire::{Loan, Reply};
use crate::arch;
use crate::memory::{self, Backing, Memory};

pub(super) struct PreparedGroup {
    devices: Vec<(Address, Device)>,
    group: Group,
    /// The RAM that is mapped for the group, and its size.
    ram: Option<(GuestRam, u64)>,
    /// Whether the group was prepared ahead, and not for a VM that waits.
    is_ready: bool,
}

/// A guest's RAM in files of huge pages, every one of which is there.
pub fn zeroed_ram(bytes: u64) -> io::Result<GuestRam> {
    let backing = Backing { shared: true, ..Backing::default() };
    let Memory { ram, collapser } =
        Memory::allocate(arch::ram_ranges(bytes), backing, Vec::new(), Vec::new())?;
    memory::populate(&ram, &Threads::default())?;
    if let Some(mut collapser) = collapser {
        collapser.scan();
    }
    Ok(ram)
}

impl PreparedGroup {
    /// Opens the group anew, so that no descriptor and no page has ever been a VM's.
    pub(super) fn prepare(members: &[HostDevice], ram_bytes: Option<u64>) -> Result<Self, Error> {
        let group = open_group(members)?;
        let devices = open_devices(&group, members)?;
        let mut ram = None;
        if let Some(bytes) = ram_bytes {
            let failed = |cause| Error::Io("prepare its memory", cause);
            let zeroed = zeroed_ram(bytes).map_err(failed)?;
            group.container().map_ram_to_lend(&zeroed).map_err(failed)?;
            ram = Some((zeroed, bytes));
        }
        Ok(Self { devices, group, ram, is_ready: true })
    }

    /// Opens no more than it takes to hold the group, for a VM that does the rest itself.
    pub(super) fn hold(members: &[HostDevice]) -> Result<Self, Error> {
        let group = open_group(members)?;
        let devices = match group.container().interface() {
            Interface::Iommufd => open_devices(&group, members)?,
            Interface::Type1 => Vec::new(),
        };
        Ok(Self { devices, group, ram: None, is_ready: false })
    }

    /// Sends all the descriptors, and closes this process's copies.
    pub(super) fn hand_over(mut self, vm: &UnixStream, ram_bytes: Option<u64>) -> io::Result<()> {
        let unused = self.ram.take_if(|(_, bytes)| Some(*bytes) != ram_bytes);
        if let Some((_, bytes)) = &unused {
            for range in arch::ram_ranges(*bytes) {
                self.group.container().unmap(range)?;
            }
        }
        let regions = self.ram.iter().flat_map(|(ram, _)| ram.iter());
        let mut fds = vec![self.group.container().as_fd()];
        fds.extend(self.group.file());
        fds.extend(self.devices.iter().map(|(_, device)| device.as_fd()));
        fds.extend(regions.filter_map(|region| Some(region.file_offset()?.file().as_fd())));
        let loan = Loan {
            ioas_id: self.group.container().ioas_id(),
            devices: self.devices.iter().map(|(address, _)| address.to_string()).collect(),
            was_ready: self.is_ready,
            unused_ram_bytes: unused.as_ref().map(|(_, bytes)| *bytes),
        };
        descriptors::send_message(vm, &Reply::Lent(loan), &fds)
    }
}

fn open_group(members: &[HostDevice]) -> Result<Group, Error> {
    Group::open(members.first().ok_or(Error::Missing)?, None)
}

fn open_devices(group: &Group, members: &[HostDevice]) -> Result<Vec<(Address, Device)>, Error> {
    let mut devices = Vec::new();
    for member in members {
        let device = group.open_device(group.find_device(member)?)?;
        device.check_reset()?;
        devices.push((member.address, device));
    }
    Ok(devices)
}
