//! A virtio driver. Its offsets are written out from the specification, not shared with the device.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

use super::{DriverQueue, FakeHypervisor};
use crate::GuestRam;
use crate::bus::{BusDevice, Space};
use crate::hypervisor::Gsi;
use crate::pci::PciRoot;
use crate::virtio::{Features, MmioTransport, PciTransport, VirtioDevice, VirtioHandle};
use crate::window::Window;

/// Which transport to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// virtio-mmio.
    Mmio,
    /// virtio-pci.
    Pci,
}

/// A register's offset on MMIO, and its offset and width in PCI's common structure.
#[derive(Clone, Copy)]
struct Register(u64, u64, usize);

const DEVICE_FEATURES_SELECT: Register = Register(0x14, 0x00, 4);
const DEVICE_FEATURES: Register = Register(0x10, 0x04, 4);
const DRIVER_FEATURES_SELECT: Register = Register(0x24, 0x08, 4);
const DRIVER_FEATURES: Register = Register(0x20, 0x0c, 4);
const STATUS: Register = Register(0x70, 0x14, 1);
const CONFIG_GENERATION: Register = Register(0xfc, 0x15, 1);
const QUEUE_SELECT: Register = Register(0x30, 0x16, 2);
const QUEUE_SIZE: Register = Register(0x38, 0x18, 2);
const QUEUE_READY: Register = Register(0x44, 0x1c, 2);
const QUEUE_AREAS: [Register; 3] =
    [Register(0x80, 0x20, 4), Register(0x90, 0x28, 4), Register(0xa0, 0x30, 4)];

const FOUND: u32 = 1 | 2;
const DRIVER_OK: u32 = 4;
const FEATURES_OK: u32 = 8;
const NEEDS_RESET: u32 = 64;

/// A guest with one device.
pub struct Guest {
    /// The guest's RAM. The first MiB holds the rings.
    pub memory: GuestRam,
    /// 4 MiB at [`Self::WINDOW`], with nothing behind them at first.
    pub window: Arc<Window>,
    /// What stands in for KVM.
    pub hypervisor: Arc<FakeHypervisor>,
    /// The device's registers, or the window that starts at its BAR.
    pub registers: Arc<dyn BusDevice>,
    /// The PCI bus, which is empty with MMIO.
    pub pci: Arc<PciRoot>,
    /// The VMM's handle on the device.
    pub handle: VirtioHandle,
    /// What takes the doorbells that the hypervisor does not.
    doorbells: Arc<dyn BusDevice>,
    via: Via,
}

impl Guest {
    /// The size of its memory.
    pub const MEMORY_BYTES: u32 = 16 << 20;
    /// Where its window is.
    pub const WINDOW: u64 = 1 << 32;
    /// Where the device's registers are.
    pub const BASE: u64 = 0xc000_0000;
    /// Where a PCI device's I/O BAR is.
    pub const PORT: u16 = 0x1000;
    /// Where in ECAM the device is.
    pub const SLOT: u64 = 1 << 15;
    /// The line of an MMIO device.
    pub const LINE: Gsi = Gsi(100);

    /// Plugs `device` in, and leaves it as firmware would.
    pub fn new(device: impl VirtioDevice, via: Via) -> Self {
        Self::with_backing(None, |_, _| device, via)
    }

    /// Gives the guest memory that another process can map, and plugs in the device that
    /// `new_device` makes for that memory and the window.
    pub fn with_shared_memory<D: VirtioDevice>(
        new_device: impl FnOnce(&GuestRam, &Arc<Window>) -> D,
        via: Via,
    ) -> Self {
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(Self::MEMORY_BYTES.into()).unwrap();
        Self::with_backing(Some(FileOffset::new(file, 0)), new_device, via)
    }

    /// As [`Self::with_shared_memory`], with memory that no other process can map.
    pub fn with_private_memory<D: VirtioDevice>(
        new_device: impl FnOnce(&GuestRam, &Arc<Window>) -> D,
        via: Via,
    ) -> Self {
        Self::with_backing(None, new_device, via)
    }

    fn with_backing<D: VirtioDevice>(
        file: Option<FileOffset>,
        new_device: impl FnOnce(&GuestRam, &Arc<Window>) -> D,
        via: Via,
    ) -> Self {
        let window = Arc::new(Window::new(Self::WINDOW..Self::WINDOW + (4 << 20)).unwrap());
        let region = (GuestAddress(0), Self::MEMORY_BYTES as usize, file);
        let memory = GuestMemoryMmap::from_ranges_with_files([region]).unwrap();
        let memory = GuestRam::new(memory, Vec::new(), vec![Arc::clone(&window)]);
        let hypervisor = Arc::<FakeHypervisor>::default();
        let pci = PciRoot::new();
        let device = Box::new(new_device(&memory, &window));
        let shared = Arc::clone(&hypervisor);
        let base = GuestAddress(Self::BASE);
        let handle;
        let registers: Arc<dyn BusDevice> = match via {
            Via::Mmio => {
                let transport =
                    MmioTransport::new(device, memory.clone(), shared, base, Self::LINE).unwrap();
                handle = transport.handle();
                Arc::new(transport)
            }
            Via::Pci => {
                let transport =
                    PciTransport::new(device, memory.clone(), shared, base, Some(Self::PORT))
                        .unwrap();
                handle = transport.handle();
                pci.insert(transport).unwrap();
                pci.window(Space::Memory, Self::BASE)
            }
        };
        let doorbells = match via {
            Via::Mmio => Arc::clone(&registers),
            Via::Pci => pci.window(Space::Ports, Self::PORT.into()),
        };
        Self { memory, window, hypervisor, registers, pci, handle, doorbells, via }
    }

    /// Shows that no byte of RAM changes during `provoke`, nor in the moment after it.
    #[track_caller]
    pub fn assert_untouched(&self, provoke: impl FnOnce()) {
        let contents = || {
            let mut bytes = vec![0; Self::MEMORY_BYTES as usize];
            self.memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
            bytes
        };
        let before = contents();
        provoke();
        std::thread::sleep(Duration::from_millis(30));
        assert!(contents() == before, "the device wrote to the guest's memory");
    }

    /// The features that the device offers.
    pub fn offered(&self) -> Features {
        let word = |select| {
            self.write(DEVICE_FEATURES_SELECT, select);
            u64::from(self.read(DEVICE_FEATURES))
        };
        Features(word(0) | word(1) << 32)
    }

    /// Resets the device, and returns whether it then agrees to `features`.
    pub fn negotiate(&self, features: Features) -> bool {
        self.reset();
        self.write(STATUS, FOUND);
        for (select, word) in (0..).zip(features.0.to_le_bytes().as_chunks().0) {
            self.write(DRIVER_FEATURES_SELECT, select);
            self.write(DRIVER_FEATURES, u32::from_le_bytes(*word));
        }
        self.write(STATUS, FOUND | FEATURES_OK);
        self.read(STATUS) & FEATURES_OK != 0
    }

    /// Starts the device with `features` and its first `N` queues.
    pub fn start_with<const N: usize>(&self, features: Features) -> [DriverQueue; N] {
        assert!(self.negotiate(features));
        let queues =
            std::array::from_fn(|index| self.add_queue(u16::try_from(index).unwrap(), features));
        self.write(STATUS, FOUND | FEATURES_OK | DRIVER_OK);
        queues
    }

    /// Starts the device with all that it offers.
    pub fn start<const N: usize>(&self) -> [DriverQueue; N] {
        self.start_with(self.offered())
    }

    /// Writes 0 to the status.
    pub fn reset(&self) {
        self.write(STATUS, 0);
    }

    /// Whether the device has set DEVICE_NEEDS_RESET.
    pub fn needs_reset(&self) -> bool {
        self.read(STATUS) & NEEDS_RESET != 0
    }

    /// Reads the device's configuration space.
    pub fn config<const N: usize>(&self, offset: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.registers.read(self.config_start() + offset, &mut bytes);
        bytes
    }

    /// Writes to the device's configuration space.
    pub fn write_config(&self, offset: u64, data: &[u8]) {
        self.registers.write(self.config_start() + offset, data);
    }

    /// The generation of the configuration space (2.5).
    pub fn config_generation(&self) -> u32 {
        self.read(CONFIG_GENERATION)
    }

    fn config_start(&self) -> u64 {
        if self.via == Via::Mmio { 0x100 } else { 0x2000 }
    }

    fn add_queue(&self, index: u16, features: Features) -> DriverQueue {
        let (space, start, offset) = match self.via {
            Via::Mmio => (Space::Memory, Self::BASE, 0x50),
            Via::Pci => (Space::Ports, Self::PORT.into(), 2 * u64::from(index)),
        };
        let hypervisor = Arc::clone(&self.hypervisor);
        let device = Arc::downgrade(&self.doorbells);
        let ring = move || {
            if !hypervisor.ring(space, start + offset, index.into()) {
                device.upgrade().unwrap().write(offset, &u32::from(index).to_le_bytes());
            }
        };
        let queue = DriverQueue::new(&self.memory, index, ring, features);
        self.write(QUEUE_SELECT, index.into());
        self.write(QUEUE_SIZE, DriverQueue::SIZE.into());
        for (register, area) in QUEUE_AREAS.into_iter().zip(queue.areas()) {
            self.write(register, area.0.try_into().unwrap());
        }
        self.write(QUEUE_READY, 1);
        queue
    }

    fn place(&self, Register(mmio, pci, width): Register) -> (u64, usize) {
        if self.via == Via::Mmio { (mmio, 4) } else { (pci, width) }
    }

    fn read(&self, register: Register) -> u32 {
        let (offset, width) = self.place(register);
        let mut bytes = [0; 4];
        self.registers.read(offset, &mut bytes[..width]);
        u32::from_le_bytes(bytes)
    }

    fn write(&self, register: Register, value: u32) {
        let (offset, width) = self.place(register);
        self.registers.write(offset, &value.to_le_bytes()[..width]);
    }
}
