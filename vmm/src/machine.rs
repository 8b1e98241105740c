//! The guest's buses, and the devices on them.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use turnstile_devices::GuestRam;
use turnstile_devices::bus::{Bus, BusDevice};
use turnstile_devices::hypervisor::{Gsi, Hypervisor};
use turnstile_devices::pci::{PciDevice, PciRoot};
use turnstile_devices::power::{PowerEvent, PowerListener, PowerRegister};
use turnstile_devices::rate_limit::Limiter;
use turnstile_devices::serial::{FlowControl, Serial};
use turnstile_devices::virtio::{MmioTransport, PciTransport, VirtioDevice};
use turnstile_init::ports;
use turnstile_sys::Event;
use vm_allocator::{AddressAllocator, AllocPolicy};
use vm_memory::GuestAddress;

use crate::arch::clock::HostClock;
use crate::arch::layout::{self, MmioSlot, widen};
use crate::arch::{Board, boot};
use crate::end::EndLatch;
use crate::last_sync::LastSync;
use crate::meter::DeviceProbe;
use crate::{End, Transport};

/// The two address spaces in which a vCPU's exits are served. They own the devices.
pub(crate) struct Buses {
    pub(crate) boot_timer: Arc<Event>,
    pub(crate) ports: Bus,
    pub(crate) memory: Bus,
}

struct Pci {
    root: Arc<PciRoot>,
    bars: AddressAllocator,
}

pub(crate) struct Machine {
    pub(crate) buses: Arc<Buses>,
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
            buses: Arc::new(Buses {
                boot_timer: Arc::new(Event::new()?),
                ports: Bus::default(),
                memory: Bus::default(),
            }),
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
            let mut transport = MmioTransport::new(
                device,
                memory,
                hypervisor,
                GuestAddress(slot.base.into()),
                slot.gsi,
            )?;
            transport.on_start_failure(ending.on_start_failure(&id));
            counters = transport.counters();
            self.map(slot.base..slot.base + MmioSlot::SIZE, Arc::new(transport))?;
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
        let size = size.max(layout::PAGE);
        let place = self.pci()?.bars.allocate(size, size, AllocPolicy::FirstMatch);
        let full = |_| io::Error::other("they need more than the 512 MiB below 4 GiB");
        place.map(|place| place.start()).map_err(full)
    }

    fn pci(&mut self) -> io::Result<&mut Pci> {
        self.pci.as_mut().ok_or(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn add_serial(
        &self,
        flow_control: FlowControl,
        output: impl Fn(u8) + Send + Sync + 'static,
    ) -> io::Result<Arc<Serial>> {
        let serial = Arc::new(Serial::new(self.line(layout::SERIAL_GSI)?, flow_control, output)?);
        self.map_ports(layout::SERIAL_PORTS, Arc::clone(&serial) as _)?;
        Ok(serial)
    }

    /// Adds the registers by which the guest ends its run, and returns the power button.
    pub(crate) fn add_power(
        &self,
        latch: Arc<EndLatch>,
        warm_reset_is_panic: bool,
    ) -> io::Result<Event> {
        let memory = self.memory.clone();
        let listener: PowerListener = Arc::new(move |event| {
            latch.declare(match event {
                PowerEvent::PowerOff => End::PowerOff,
                PowerEvent::Reset
                    if warm_reset_is_panic && boot::asked_for_warm_reboot(&memory) =>
                {
                    End::Panic
                }
                PowerEvent::Reset => End::Reboot,
                PowerEvent::Panic => return latch.report_panic(),
            });
        });
        for (port, register) in [
            (layout::I8042_COMMAND_PORT, PowerRegister::i8042(Arc::clone(&listener))),
            (layout::SLEEP_PORT, PowerRegister::acpi_sleep(Arc::clone(&listener))),
            (layout::PVPANIC_PORT, PowerRegister::pvpanic(listener)),
        ] {
            self.map_ports(port..port + 1, Arc::new(register))?;
        }
        self.line(layout::POWER_BUTTON_GSI)
    }

    /// Adds the ports through which Turnstile's PID 1 reads the time and reports its last sync.
    pub(crate) fn add_pid_1_ports(&self, devices: &[DeviceProbe]) -> io::Result<Arc<LastSync>> {
        let last_sync = Arc::new(LastSync::new(devices));
        self.map_ports(ports::CLOCK, Arc::new(HostClock::default()))?;
        self.map_ports(ports::LAST_SYNC..ports::LAST_SYNC + 1, Arc::clone(&last_sync) as _)?;
        Ok(last_sync)
    }

    fn add_pci_root(&mut self) -> io::Result<()> {
        let (root, window) = (PciRoot::new(), widen(layout::PCI_WINDOW));
        self.map_ports(layout::PCI_CONFIG_PORTS, root.config_ports())?;
        self.map(layout::PCI_ECAM, root.ecam())?;
        self.map(layout::PCI_WINDOW, root.window(window.start))?;
        let high = self.high_pci_window.clone();
        if !high.is_empty() {
            self.buses
                .memory
                .insert(high.clone(), root.window(high.start))
                .map_err(io::Error::other)?;
        }
        let bars = AddressAllocator::new(window.start, window.end - window.start)
            .map_err(io::Error::other)?;
        self.pci = Some(Pci { root, bars });
        Ok(())
    }

    fn line(&self, gsi: Gsi) -> io::Result<Event> {
        let event = Event::new()?;
        self.hypervisor.attach_interrupt(gsi, &event)?;
        Ok(event)
    }

    pub(crate) fn map_ports(
        &self,
        ports: Range<u16>,
        device: Arc<dyn BusDevice>,
    ) -> io::Result<()> {
        self.buses.ports.insert(widen(ports), device).map_err(io::Error::other)
    }

    fn map(&self, addresses: Range<u32>, device: Arc<dyn BusDevice>) -> io::Result<()> {
        self.buses.memory.insert(widen(addresses), device).map_err(io::Error::other)
    }
}
