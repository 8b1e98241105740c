//! One IOMMU group, made ready for a VM.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use turnstile_devices::GuestRam;
use turnstile_devices::vfio::{Address, Device, Error, Group};
use turnstile_sys::descriptors;
use turnstile_sys::threads::Threads;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::wire::Reply;
use crate::arch;
use crate::memory::{self, Backing, Memory};

pub(super) struct PreparedGroup {
    devices: Vec<(Address, Device)>,
    group: Group,
    /// The RAM that is mapped for the group, and its size.
    ram: Option<(GuestRam, u64)>,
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
    pub(super) fn prepare(
        number: u32,
        addresses: &[Address],
        ram_bytes: Option<u64>,
    ) -> Result<Self, Error> {
        let group = Group::open(number, None)?;
        let open = |address: &Address| {
            let device = group.open_device(*address)?;
            device.check_reset().map(|()| (*address, device))
        };
        let devices = addresses.iter().map(open).collect::<Result<_, _>>()?;
        let mut ram = None;
        if let Some(bytes) = ram_bytes {
            let failed = |cause| Error::Io("prepare its memory", cause);
            let zeroed = zeroed_ram(bytes).map_err(failed)?;
            group.container().map_ram(&zeroed).map_err(failed)?;
            ram = Some((zeroed, bytes));
        }
        Ok(Self { devices, group, ram })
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
        let mut fds = vec![self.group.container().as_fd(), self.group.as_fd()];
        fds.extend(self.devices.iter().map(|(_, device)| device.as_fd()));
        fds.extend(regions.filter_map(|region| Some(region.file_offset()?.file().as_fd())));
        let devices = self.devices.iter().map(|(address, _)| address.to_string()).collect();
        let reply =
            Reply::Lent { devices, unused_ram_bytes: unused.as_ref().map(|(_, bytes)| *bytes) };
        descriptors::send_message(vm, &reply, &fds)
    }
}
