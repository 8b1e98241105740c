//! Gives each device its place: a slot on the PCI bus, or an MMIO address and an interrupt line.

use std::io;
use std::iter::StepBy;
use std::ops::Range;
use std::sync::{Arc, Weak};

use log::debug;
use turnstile_devices::counters::DeviceCounters;
use turnstile_devices::pci::{PciDevice, PciRoot};
use turnstile_devices::virtio::{MmioTransport, PciTransport, VirtioDevice, VirtioHandle};
use vm_allocator::{AddressAllocator, AllocPolicy};
use vm_memory::GuestAddress;

use super::context::VmContext;
use crate::arch::{self, Board, MmioSlot, Platform};
use crate::config::Transport;

pub(super) struct DeviceBus {
    pub(super) platform: Arc<Platform>,
    /// `None` on the MMIO transport.
    pub(super) pci_root: Option<Arc<PciRoot>>,
    /// What the firmware's tables say of the devices.
    pub(super) board: Board,
    bars: AddressAllocator,
    /// The first port of each I/O BAR that is still to be given out.
    port_bars: StepBy<Range<u16>>,
}

/// A virtio device on the bus.
pub(super) struct PlacedVirtio {
    pub(super) pci_slot: Option<usize>,
    pub(super) mmio: Weak<MmioTransport>,
    pub(super) handle: VirtioHandle,
    pub(super) counters: Arc<DeviceCounters>,
}

/// When a device joins its guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AttachTime {
    /// A restored guest knows the device in this PCI slot, if there is one.
    AtBoot { pci_slot: Option<usize> },
    /// The guest then places the device's BARs itself.
    ByHotPlug,
}

impl DeviceBus {
    pub(super) fn new(
        platform: Arc<Platform>,
        transport: Transport,
        vm: &VmContext,
        high_pci_window: Range<u64>,
    ) -> io::Result<Self> {
        let pci_root = match transport {
            Transport::Pci => Some(platform.add_pci_root(high_pci_window.clone())?),
            Transport::Mmio => None,
        };
        let window = arch::PCI_BAR_WINDOW;
        let bars = AddressAllocator::new(window.start, window.end - window.start)
            .map_err(io::Error::other)?;
        let board = Board {
            cpus: vm.cpus,
            has_keyboard: platform.keyboard().is_some(),
            has_pci: pci_root.is_some(),
            // In segment 0 Linux prefers the configuration ports, at two exits an access, to ECAM, at one
            // (`raw_pci_read` in arch/x86/pci/common.c). But scripts for Firecracker name that segment.
            pci_segment: if vm.boots_plainly { 0 } else { 1 },
            high_pci_window,
            intx_slots: Vec::new(),
            mmio_devices: Vec::new(),
        };
        let port_bars = arch::PCI_PORT_WINDOW.step_by(PciTransport::MAX_PORTS.into());
        Ok(Self { platform, pci_root, board, bars, port_bars })
    }

    /// Puts `device` behind the VM's transport.
    pub(super) fn add_virtio(
        &mut self,
        id: &str,
        device: Box<dyn VirtioDevice>,
        arrives: AttachTime,
        vm: &VmContext,
    ) -> io::Result<PlacedVirtio> {
        let ram = vm.ram.clone();
        let hypervisor = Arc::clone(&vm.kvm_vm);
        if self.pci_root.is_some() {
            let bar = match arrives {
                AttachTime::AtBoot { .. } => self.allocate_bar(PciTransport::BAR_SIZE)?,
                AttachTime::ByHotPlug => 0,
            };
            let first_port = match arrives {
                // Small drivers, as unikernels have, may fail on an I/O BAR and not look further.
                _ if !vm.is_linux => None,
                AttachTime::AtBoot { .. } => self.port_bars.next(),
                AttachTime::ByHotPlug => Some(0),
            };
            let mut transport =
                PciTransport::new(device, ram, hypervisor, GuestAddress(bar), first_port)?;
            transport.on_start_failure(vm.ending.on_start_failure(id));
            let handle = transport.handle();
            let counters = transport.counters();
            let first_slot = match arrives {
                AttachTime::AtBoot { pci_slot: Some(slot) } => slot,
                _ => 0,
            };
            let slot = self.add_function_from(first_slot, id, transport)?;
            return Ok(PlacedVirtio { pci_slot: Some(slot), mmio: Weak::new(), handle, counters });
        }
        let slot = MmioSlot::all()
            .nth(self.board.mmio_devices.len())
            .ok_or(io::ErrorKind::QuotaExceeded)?;
        let mut transport =
            MmioTransport::new(device, ram, hypervisor, slot.address(), slot.interrupt())?;
        transport.on_start_failure(vm.ending.on_start_failure(id));
        let handle = transport.handle();
        let counters = transport.counters();
        let transport = Arc::new(transport);
        let mmio = Arc::downgrade(&transport);
        self.platform.add_mmio_device(slot, transport)?;
        self.board.mmio_devices.push(slot);
        debug!("{id} is at {:#x}, with interrupt {}", slot.address().0, slot.interrupt().0);
        Ok(PlacedVirtio { pci_slot: None, mmio, handle, counters })
    }

    /// Puts a function in the first free PCI slot, and returns that slot.
    pub(super) fn add_function(
        &self,
        id: &str,
        function: impl PciDevice + 'static,
    ) -> io::Result<usize> {
        self.add_function_from(0, id, function)
    }

    fn add_function_from(
        &self,
        first_slot: usize,
        id: &str,
        function: impl PciDevice + 'static,
    ) -> io::Result<usize> {
        let root = self.pci_root.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let slot = root.insert_from(first_slot, function).map_err(io::Error::other)?;
        debug!("{id} is at PCI address 00:{slot:02x}.0");
        Ok(slot)
    }

    /// Finds a place below 4 GiB. No two BARs share a page, which could then not be mapped.
    pub(super) fn allocate_bar(&mut self, size: u64) -> io::Result<u64> {
        let size = size.max(arch::PAGE_SIZE);
        match self.bars.allocate(size, size, AllocPolicy::FirstMatch) {
            Ok(place) => Ok(place.start()),
            Err(_) => Err(io::Error::other("they need more than the 512 MiB below 4 GiB")),
        }
    }
}
