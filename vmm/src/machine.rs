//! The guest's buses, and the devices on them.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use turnstile_devices::GuestRam;
use turnstile_devices::counters::DeviceCounters;
use turnstile_devices::hypervisor::Hypervisor;
use turnstile_devices::pci::{PciDevice, PciRoot};
use turnstile_devices::rate_limit::Limiter;
use turnstile_devices::virtio::{MmioTransport, PciTransport, VirtioDevice};
use vm_allocator::{AddressAllocator, AllocPolicy};
use vm_memory::GuestAddress;

use crate::Transport;
use crate::arch::{self, Board, MmioSlot, Platform};
use crate::end::EndLatch;

pub(crate) struct DeviceProbe {
    pub(crate) id: String,
    pub(crate) counters: Arc<DeviceCounters>,
}

struct Pci {
    root: Arc<PciRoot>,
    bars: AddressAllocator,
}

pub(crate) struct Machine {
    pub(crate) platform: Arc<Platform>,
    /// By ID.
    pub(crate) limiters: BTreeMap<String, Arc<Limiter>>,
    memory: GuestRam,
    hypervisor: Arc<dyn Hypervisor>,
    pci: Option<Pci>,
    high_pci_window: Range<u64>,
    intx_slots: Vec<usize>,
    /// Each PCI device's, by ID.
    pub(crate) slots: Vec<(String, usize)>,
    mmio_devices: Vec<MmioSlot>,
}

impl Machine {
    pub(crate) fn new(
        memory: GuestRam,
        hypervisor: Arc<dyn Hypervisor>,
        transport: Transport,
        high_pci_window: Range<u64>,
    ) -> io::Result<Self> {
        let mut machine = Self {
            platform: Arc::new(Platform::new(Arc::clone(&hypervisor))?),
            limiters: BTreeMap::new(),
            memory,
            hypervisor,
            pci: None,
            high_pci_window,
            intx_slots: Vec::new(),
            slots: Vec::new(),
            mmio_devices: Vec::new(),
        };
        if transport == Transport::Pci {
            machine.add_pci_root()?;
        }
        Ok(machine)
    }

    /// Closes the devices, even if the PCI bus has another owner.
    pub(crate) fn close(self) {
        self.pci.iter().for_each(|pci| pci.root.clear());
    }

    pub(crate) fn board(&self, cpus: u8) -> Board {
        Board {
            cpus,
            has_pci: self.pci.is_some(),
            high_pci_window: self.high_pci_window.clone(),
            intx_slots: self.intx_slots.clone(),
            mmio_devices: self.mmio_devices.clone(),
        }
    }

    /// Puts `device` behind the VM's transport.
    pub(crate) fn add_virtio(
        &mut self,
        id: String,
        device: Box<dyn VirtioDevice>,
        ending: &Arc<EndLatch>,
    ) -> io::Result<DeviceProbe> {
        self.limiters
            .extend(device.limiters().into_iter().map(|(end, it)| (format!("{id}{end}"), it)));
        let counters;
        let (memory, hypervisor) = (self.memory.clone(), Arc::clone(&self.hypervisor));
        if self.pci.is_some() {
            let bar = GuestAddress(self.allocate_bar(PciTransport::BAR_SIZE)?);
            let mut function = PciTransport::new(device, memory, hypervisor, bar)?;
            function.on_start_failure(ending.on_start_failure(&id));
            counters = function.counters();
            self.insert(&id, function)?;
        } else {
            let slot =
                MmioSlot::all().nth(self.mmio_devices.len()).ok_or(io::ErrorKind::QuotaExceeded)?;
            let mut transport =
                MmioTransport::new(device, memory, hypervisor, slot.address(), slot.interrupt())?;
            transport.on_start_failure(ending.on_start_failure(&id));
            counters = transport.counters();
            self.platform.add_mmio_device(slot, Arc::new(transport))?;
            self.mmio_devices.push(slot);
        }
        Ok(DeviceProbe { id, counters })
    }

    /// Puts a function that may use INTx on the PCI bus, and returns its slot.
    pub(crate) fn add_function(
        &mut self,
        id: &str,
        function: impl PciDevice + 'static,
    ) -> io::Result<usize> {
        self.insert(id, function).inspect(|slot| self.intx_slots.push(*slot))
    }

    pub(crate) fn pci_root(&self) -> Option<Arc<PciRoot>> {
        self.pci.as_ref().map(|pci| Arc::clone(&pci.root))
    }

    fn insert(&mut self, id: &str, function: impl PciDevice + 'static) -> io::Result<usize> {
        let slot = self.pci()?.root.insert(function).map_err(io::Error::other)?;
        self.slots.push((id.into(), slot));
        Ok(slot)
    }

    /// Finds a place below 4 GiB. No two BARs share a page, which could then not be mapped.
    pub(crate) fn allocate_bar(&mut self, size: u64) -> io::Result<u64> {
        let size = size.max(arch::PAGE_SIZE);
        let place = self.pci()?.bars.allocate(size, size, AllocPolicy::FirstMatch);
        let full = |_| io::Error::other("they need more than the 512 MiB below 4 GiB");
        place.map(|place| place.start()).map_err(full)
    }

    fn pci(&mut self) -> io::Result<&mut Pci> {
        self.pci.as_mut().ok_or(io::ErrorKind::Unsupported.into())
    }

    fn add_pci_root(&mut self) -> io::Result<()> {
        let root = self.platform.add_pci_root(self.high_pci_window.clone())?;
        let window = arch::PCI_BAR_WINDOW;
        let bars = AddressAllocator::new(window.start, window.end - window.start)
            .map_err(io::Error::other)?;
        self.pci = Some(Pci { root, bars });
        Ok(())
    }
}
