//! The guest's two address spaces, ports and MMIO, and the devices that a PC has at fixed places.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use kvm_ioctls::VcpuExit;
use serde::{Deserialize, Serialize};
use turnstile_devices::GuestRam;
use turnstile_devices::bus::{Bus, BusDevice, Space};
use turnstile_devices::counters::Counter;
use turnstile_devices::hypervisor::{Gsi, Hypervisor};
use turnstile_devices::i8042::{I8042, SavedI8042};
use turnstile_devices::pci::PciRoot;
use turnstile_devices::power::{PowerEvent, PowerListener, PowerRegister};
use turnstile_devices::serial::{FlowControl, SavedSerial, Serial};
use turnstile_init::ports;
use turnstile_init::setup::PASSTHROUGH_PORT;
use turnstile_sys::{Event, random_bytes};
use vm_memory::Bytes;

use super::clock::HostClock;
use super::layout::{self, MmioSlot, widen};
use crate::End;
use crate::end::EndLatch;
use crate::stats::Counts;

/// What Linux writes to [`layout::RESET_FLAG`] to ask for a warm reboot.
const WARM_REBOOT: u16 = 0x1234;

/// Serves the exits of all vCPUs, and owns the devices that they reach.
pub(crate) struct Platform {
    /// Raised when the guest says, in Firecracker's way, that it has booted.
    pub(crate) boot_timer: Arc<Event>,
    /// Kept open, since KVM delivers its interrupt in the background.
    generation_line: OnceLock<Event>,
    ports: Bus,
    mmio: Bus,
    hypervisor: Arc<dyn Hypervisor>,
    serial: OnceLock<Arc<Serial>>,
    keyboard: OnceLock<Arc<I8042>>,
    clock: Arc<HostClock>,
}

/// What a snapshot holds of the devices at fixed places.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SavedPlatform {
    serial: Option<SavedSerial>,
    /// The register at port 0xCF8.
    pci_address: u32,
    latched_time_ns: i64,
    #[serde(default)]
    keyboard: Option<SavedI8042>,
}

/// What is left for a vCPU's thread to do about an exit.
pub(crate) enum ExitAction<'a> {
    Done,
    /// The guest has written this byte to start or end a phase of the statistics.
    PhaseMark(u8),
    /// The exit is no access to a device.
    Other(VcpuExit<'a>),
}

/// Counts the exits that one vCPU's thread has served.
#[derive(Default)]
pub(crate) struct VmmExits {
    port_reads: Counter,
    port_writes: Counter,
    mmio_reads: Counter,
    mmio_writes: Counter,
}

/// Accesses to ports and to MMIO that KVM has passed on.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Accesses {
    pub port_reads: u64,
    pub port_writes: u64,
    pub mmio_reads: u64,
    pub mmio_writes: u64,
}

impl VmmExits {
    pub(crate) fn counts(&self) -> Counts {
        let io = self.port_reads.get() + self.port_writes.get();
        let mmio = self.mmio_reads.get() + self.mmio_writes.get();
        [("io".into(), io), ("mmio".into(), mmio)].into()
    }

    pub(crate) fn add_to(&self, accesses: &mut Accesses) {
        accesses.port_reads += self.port_reads.get();
        accesses.port_writes += self.port_writes.get();
        accesses.mmio_reads += self.mmio_reads.get();
        accesses.mmio_writes += self.mmio_writes.get();
    }
}

impl Platform {
    pub(crate) fn new(hypervisor: Arc<dyn Hypervisor>) -> io::Result<Self> {
        Ok(Self {
            boot_timer: Arc::new(Event::new()?),
            generation_line: OnceLock::new(),
            ports: Bus::default(),
            mmio: Bus::default(),
            hypervisor,
            serial: OnceLock::new(),
            keyboard: OnceLock::new(),
            clock: Arc::default(),
        })
    }

    pub(crate) fn save(&self) -> SavedPlatform {
        let mut pci_address = [0; 4];
        self.ports.read(layout::PCI_CONFIG_PORTS.start.into(), &mut pci_address);
        SavedPlatform {
            serial: self.serial.get().map(|serial| serial.save()),
            pci_address: u32::from_le_bytes(pci_address),
            latched_time_ns: self.clock.latched(),
            keyboard: self.keyboard.get().map(|keyboard| keyboard.save()),
        }
    }

    /// The interrupt controllers must have their state, as a device may interrupt at once.
    pub(crate) fn restore(&self, saved: &SavedPlatform) -> io::Result<()> {
        self.ports.write(layout::PCI_CONFIG_PORTS.start.into(), &saved.pci_address.to_le_bytes());
        self.clock.set_latched(saved.latched_time_ns);
        if let (Some(keyboard), Some(saved)) = (self.keyboard.get(), &saved.keyboard) {
            keyboard.restore(saved)?;
        }
        match (self.serial.get(), &saved.serial) {
            (Some(serial), Some(saved)) => serial.restore(saved),
            _ => Ok(()),
        }
    }

    /// Counts `exit`, and passes it to the device that it is for.
    pub(crate) fn serve<'a>(&self, exit: VcpuExit<'a>, exits: &VmmExits) -> ExitAction<'a> {
        match exit {
            VcpuExit::IoIn(..) => exits.port_reads.add(1),
            VcpuExit::IoOut(..) => exits.port_writes.add(1),
            VcpuExit::MmioRead(..) => exits.mmio_reads.add(1),
            VcpuExit::MmioWrite(..) => exits.mmio_writes.add(1),
            _ => {}
        }
        match exit {
            VcpuExit::IoIn(port, data) => self.ports.read(port.into(), data),
            VcpuExit::IoOut(layout::PHASE_PORT, &[mark, ..]) => return ExitAction::PhaseMark(mark),
            VcpuExit::IoOut(port, data) => self.ports.write(port.into(), data),
            VcpuExit::MmioRead(address, data) => self.mmio.read(address, data),
            VcpuExit::MmioWrite(layout::BOOT_TIMER, &[layout::HAS_BOOTED]) => {
                self.boot_timer.raise()
            }
            VcpuExit::MmioWrite(address, data) => self.mmio.write(address, data),
            other => return ExitAction::Other(other),
        }
        ExitAction::Done
    }

    pub(crate) fn add_serial(
        &self,
        flow_control: FlowControl,
        output: impl Fn(u8) + Send + Sync + 'static,
    ) -> io::Result<Arc<Serial>> {
        let serial = Arc::new(Serial::new(self.line(layout::SERIAL_GSI)?, flow_control, output)?);
        self.map_ports(layout::SERIAL_PORTS, Arc::clone(&serial) as _)?;
        self.serial.get_or_init(|| Arc::clone(&serial));
        Ok(serial)
    }

    /// Adds the registers by which the guest ends its run, and returns the power button.
    ///
    /// `warm_reset_is_panic` says that Linux was told to ask for a warm reboot only after a panic.
    /// The reset line is the keyboard controller's, which does nothing else without `has_keyboard`.
    pub(crate) fn add_power(
        &self,
        ram: GuestRam,
        ending: Arc<EndLatch>,
        warm_reset_is_panic: bool,
        has_keyboard: bool,
    ) -> io::Result<Event> {
        let is_warm = move || matches!(ram.read_obj(layout::RESET_FLAG), Ok(WARM_REBOOT));
        let listener: PowerListener = Arc::new(move |event| match event {
            PowerEvent::PowerOff => ending.declare(End::PowerOff),
            PowerEvent::Reset if warm_reset_is_panic && is_warm() => ending.declare(End::Panic),
            PowerEvent::Reset => ending.declare(End::Reboot),
            PowerEvent::Panic => ending.report_panic(),
        });
        if has_keyboard {
            let keyboard = I8042::new(self.line(layout::KEYBOARD_GSI)?, Arc::clone(&listener));
            self.map_port(layout::I8042_DATA_PORT, keyboard.data_port())?;
            self.map_port(layout::I8042_COMMAND_PORT, keyboard.command_port())?;
            self.keyboard.get_or_init(|| keyboard);
        } else {
            let reset = PowerRegister::i8042(Arc::clone(&listener));
            self.map_port(layout::I8042_COMMAND_PORT, Arc::new(reset))?;
        }
        for (port, register) in [
            (layout::SLEEP_PORT, PowerRegister::acpi_sleep(Arc::clone(&listener))),
            (layout::PVPANIC_PORT, PowerRegister::pvpanic(listener)),
        ] {
            self.map_port(port, Arc::new(register))?;
        }
        self.line(layout::POWER_BUTTON_GSI)
    }

    /// The keyboard controller, if [`Self::add_power`] has added one.
    pub(crate) fn keyboard(&self) -> Option<Arc<I8042>> {
        self.keyboard.get().cloned()
    }

    /// Adds the registers through which Turnstile's PID 1 reads the time and reports its last sync.
    pub(crate) fn add_pid_1_registers(&self, last_sync: Arc<dyn BusDevice>) -> io::Result<()> {
        self.map_ports(ports::CLOCK, Arc::clone(&self.clock) as _)?;
        self.map_ports(ports::LAST_SYNC..ports::LAST_SYNC + 1, last_sync)
    }

    /// Adds the register at which PID 1 asks whether the passed-through devices are ready.
    pub(crate) fn add_passthrough_register(&self, register: Arc<dyn BusDevice>) -> io::Result<()> {
        self.map_ports(PASSTHROUGH_PORT..PASSTHROUGH_PORT + 1, register)
    }

    /// Adds the PCI bus. Its large BARs lie in `high_window`, which may be empty.
    pub(crate) fn add_pci_root(&self, high_window: Range<u64>) -> io::Result<Arc<PciRoot>> {
        let root = PciRoot::new();
        self.map_ports(layout::PCI_CONFIG_PORTS, root.config_ports())?;
        self.map_mmio(widen(layout::PCI_ECAM), root.ecam())?;
        let ports = layout::PCI_PORT_WINDOW;
        self.map_ports(ports.clone(), root.window(Space::Ports, ports.start.into()))?;
        for window in [layout::PCI_BAR_WINDOW, high_window] {
            if !window.is_empty() {
                self.map_mmio(window.clone(), root.window(Space::Memory, window.start))?;
            }
        }
        Ok(root)
    }

    pub(crate) fn add_mmio_device(
        &self,
        slot: MmioSlot,
        device: Arc<dyn BusDevice>,
    ) -> io::Result<()> {
        self.map_mmio(widen(slot.base..slot.base + MmioSlot::SIZE), device)
    }

    /// Gives a restored guest a new VM generation ID, on which Linux reseeds its random numbers.
    /// The interrupt controllers must have their saved state by now, or the interrupt is lost.
    pub(crate) fn renew_generation_id(&self, ram: &GuestRam) -> io::Result<()> {
        ram.write_slice(&random_bytes::<16>()?, layout::GENERATION_ID).map_err(io::Error::other)?;
        let line = self.line(layout::GENERATION_ID_GSI)?;
        self.generation_line.get_or_init(|| line).raise();
        Ok(())
    }

    /// An event that raises the interrupt line `gsi`.
    fn line(&self, gsi: Gsi) -> io::Result<Event> {
        let event = Event::new()?;
        self.hypervisor.attach_interrupt(gsi, &event)?;
        Ok(event)
    }

    fn map_port(&self, port: u16, device: Arc<dyn BusDevice>) -> io::Result<()> {
        self.map_ports(port..port + 1, device)
    }

    fn map_ports(&self, ports: Range<u16>, device: Arc<dyn BusDevice>) -> io::Result<()> {
        self.ports.insert(widen(ports), device).map_err(io::Error::other)
    }

    fn map_mmio(&self, addresses: Range<u64>, device: Arc<dyn BusDevice>) -> io::Result<()> {
        self.mmio.insert(addresses, device).map_err(io::Error::other)
    }
}
