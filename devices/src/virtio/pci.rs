//! virtio over PCI, with MSI-X (4.1).
//!
//! A queue can have two doorbells: a port, and an address in the memory BAR. The port is offered
//! first, because KVM need not decode the instruction that writes it. An MMIO write needs that on
//! AMD, and on Intel whenever it goes on to user space.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use turnstile_sys as sys;
use turnstile_sys::threads::StartFailureHandler;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vm_memory::GuestAddress;

use super::device::VirtioDevice;
use super::handle::VirtioHandle;
use super::signals::{Delivery, NO_VECTOR, Source};
use super::state::{DeviceState, Half, Register, SavedVirtio};
use crate::GuestRam;
use crate::bus::{Space, read_from, value_of};
use crate::counters::DeviceCounters;
use crate::hypervisor::{Doorbell, Hypervisor};
use crate::notifier::Notifier;
use crate::pci::{ConfigSpace, Identity, MappedBar, Msix, PciDevice};

const VENDOR: u16 = 0x1af4;
const FIRST_MODERN_DEVICE: u16 = 0x1040;
const CLASS_STORAGE: u16 = 0x0180;
const CLASS_OTHER: u16 = 0xff00;

/// This BAR has a page for each structure.
const REGISTER_BAR: u8 = 0;
const PAGE: u32 = 0x1000;
const COMMON: u32 = 0;
const ISR: u32 = PAGE;
const DEVICE_CONFIG: u32 = 2 * PAGE;
const NOTIFY: u32 = 3 * PAGE;
const MSIX_TABLE: u32 = 4 * PAGE;
const MSIX_PENDING: u32 = 5 * PAGE;
const NOTIFY_STRIDE: u32 = 4;

/// KVM maps it, and it stays where it is even if the guest moves the BAR.
const SHARED_MEMORY_BAR: u8 = 2;

/// This BAR has nothing but doorbells.
const PORT_BAR: u8 = 4;
const PORT_STRIDE: u16 = 2;
const MIN_PORT_BAR_SIZE: u16 = 4;

// 4.1.4: Virtio Structure PCI Capabilities.
const VENDOR_CAPABILITY: u8 = 0x09;
const CAP_COMMON: u8 = 1;
const CAP_NOTIFY: u8 = 2;
const CAP_ISR: u8 = 3;
const CAP_DEVICE: u8 = 4;
const CAP_ACCESS: u8 = 5;
const CAP_SHARED_MEMORY: u8 = 8;
const CAP_BAR_FIELD: usize = 4;
const CAP_OFFSET_FIELD: usize = 8;
const CAP_LENGTH_FIELD: usize = 12;
const CAP_DATA_FIELD: usize = 16;

// 4.1.4.3: the fields of the common structure that MMIO does not have.
const CONFIG_VECTOR: u32 = 0x10;
const QUEUE_COUNT: u32 = 0x12;
const CONFIG_GENERATION: u32 = 0x15;
const QUEUE_VECTOR: u32 = 0x1a;
const QUEUE_NOTIFY_OFFSET: u32 = 0x1e;
const FIRST_QUEUE_ADDRESS: u32 = 0x20;
const COMMON_SIZE: u32 = 0x38;

fn shared_register(offset: u32) -> Option<Register> {
    Some(match offset {
        0x00 => Register::DeviceFeaturesSelect,
        0x04 => Register::DeviceFeatures,
        0x08 => Register::DriverFeaturesSelect,
        0x0c => Register::DriverFeatures,
        0x14 => Register::Status,
        0x16 => Register::QueueSelect,
        0x18 => Register::QueueSize,
        0x1c => Register::QueueReady,
        0x20 => Register::QueueDescriptors(Half::Low),
        0x24 => Register::QueueDescriptors(Half::High),
        0x28 => Register::QueueAvailable(Half::Low),
        0x2c => Register::QueueAvailable(Half::High),
        0x30 => Register::QueueUsed(Half::Low),
        0x34 => Register::QueueUsed(Half::High),
        _ => return None,
    })
}

/// A virtio device as a PCI function, with a vector for each queue and one for its configuration.
pub struct PciTransport {
    state: Arc<Mutex<DeviceState>>,
    config: ConfigSpace,
    msix: Msix,
    queue_count: u16,
    access_capability: usize,
    /// The BAR whose doorbells the hypervisor listens to. A driver uses only one, and each doorbell
    /// that is added makes KVM wait for its readers.
    doorbell_bar: u8,
}

/// What a snapshot holds of a [`PciTransport`] and its device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedPci {
    config_space: Vec<u8>,
    msix_table: Vec<[u32; 4]>,
    doorbell_bar: u8,
    virtio: SavedVirtio,
}

impl SavedPci {
    /// Whether the device had taken requests that it had yet to answer.
    pub fn has_requests_in_flight(&self) -> bool {
        self.virtio.has_requests_in_flight()
    }
}

impl PciTransport {
    /// The size of the BAR with the registers, and its alignment.
    pub const BAR_SIZE: u64 = 8 * PAGE as u64;

    /// The most ports that an I/O BAR may have (PCI Local Bus 3.0, 6.2.5.1).
    pub const MAX_PORTS: u16 = 256;

    /// Wraps `device`, with its registers at `bar` until the guest moves them.
    ///
    /// With a `first_port`, which is a multiple of [`Self::MAX_PORTS`], the device has doorbells
    /// there too, unless it has too many queues.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: GuestRam,
        hypervisor: Arc<dyn Hypervisor>,
        bar: GuestAddress,
        first_port: Option<u16>,
    ) -> io::Result<Self> {
        let id = device.device_id();
        let queue_count = u16::try_from(device.queue_counters().len()).map_err(io::Error::other)?;
        let config_size = u32::try_from(device.config().len()).map_err(io::Error::other)?;
        let mut config = ConfigSpace::new(Identity {
            vendor: VENDOR,
            device: FIRST_MODERN_DEVICE + u16::try_from(id).map_err(io::Error::other)?,
            revision: 1,
            class: if id == VIRTIO_ID_BLOCK { CLASS_STORAGE } else { CLASS_OTHER },
        });
        config.add_bar(REGISTER_BAR, bar.0..bar.0 + Self::BAR_SIZE);
        let vectors = queue_count + 1;
        let msix =
            Msix::new(Arc::clone(&hypervisor), &mut config, vectors, MSIX_TABLE, MSIX_PENDING)?;
        add_structure(&mut config, CAP_COMMON, REGISTER_BAR, COMMON, COMMON_SIZE, None);
        add_structure(&mut config, CAP_ISR, REGISTER_BAR, ISR, 1, None);
        add_structure(&mut config, CAP_DEVICE, REGISTER_BAR, DEVICE_CONFIG, config_size, None);
        // A driver takes the first capability of a kind that it can use (4.1.4.1).
        let mut doorbell_bar = REGISTER_BAR;
        if let Some(first_port) = first_port
            && queue_count <= Self::MAX_PORTS / PORT_STRIDE
        {
            add_port_doorbells(&mut config, first_port, queue_count);
            doorbell_bar = PORT_BAR;
        }
        add_structure(&mut config, CAP_NOTIFY, REGISTER_BAR, NOTIFY, PAGE, Some(NOTIFY_STRIDE));
        let access_capability = add_structure(&mut config, CAP_ACCESS, 0, 0, 0, Some(0));
        config.allow(access_capability + CAP_BAR_FIELD, &[0xff]);
        config.allow(access_capability + CAP_OFFSET_FIELD, &[0xff; 12]);
        if let Some(region) = device.shared_memory() {
            add_shared_memory(&mut config, region);
        }

        let state = DeviceState::new(device, memory, hypervisor, Delivery::vectors(msix.events()))?;
        let state = Arc::new(Mutex::new(state));
        Ok(Self { state, config, msix, queue_count, access_capability, doorbell_bar })
    }

    /// The VMM's handle on the device.
    pub fn handle(&self) -> VirtioHandle {
        VirtioHandle::new(&self.state)
    }

    /// Has `handler` told if the host cannot start the device.
    pub fn on_start_failure(&mut self, handler: StartFailureHandler) {
        sys::lock(&self.state).on_start_failure = Some(handler);
    }

    /// The device's counters.
    pub fn counters(&self) -> Arc<DeviceCounters> {
        Arc::clone(&sys::lock(&self.state).counters)
    }

    /// The state of the device, which must be suspended.
    pub fn save(&self) -> io::Result<SavedPci> {
        Ok(SavedPci {
            config_space: self.config.bytes().to_vec(),
            msix_table: self.msix.table(),
            doorbell_bar: self.doorbell_bar,
            virtio: sys::lock(&self.state).save()?,
        })
    }

    /// Gives a new device the state of a saved one, and leaves it suspended.
    pub fn restore(&mut self, saved: &SavedPci) -> io::Result<()> {
        let mut state = sys::lock(&self.state);
        state.restore(&saved.virtio)?;
        // This changes only the bits that a guest can.
        self.config.write(0, &saved.config_space);
        self.msix.restore(&saved.msix_table, &self.config)?;
        self.doorbell_bar = if saved.doorbell_bar == PORT_BAR { PORT_BAR } else { REGISTER_BAR };
        self.place_doorbells(&mut state);
        Ok(())
    }

    fn read_common(&self, state: &mut DeviceState, offset: u32) -> u32 {
        match (offset, state.selected_queue()) {
            (CONFIG_VECTOR, _) => state.signals().vector(Source::Config).into(),
            (QUEUE_COUNT, _) => self.queue_count.into(),
            (CONFIG_GENERATION, _) => state.config_generation() & 0xff,
            (QUEUE_VECTOR, Some(queue)) => state.signals().vector(Source::Queue(queue)).into(),
            (QUEUE_VECTOR, None) => NO_VECTOR.into(),
            (QUEUE_NOTIFY_OFFSET, queue) => queue.unwrap_or(0).into(),
            _ => shared_register(offset).map_or(0, |register| state.read(register)),
        }
    }

    fn write_common(&self, state: &mut DeviceState, offset: u32, value: u32) {
        let vector = u16::try_from(value).unwrap_or(NO_VECTOR);
        match (offset, state.selected_queue(), shared_register(offset)) {
            (CONFIG_VECTOR, ..) => state.signals().set_vector(Source::Config, vector),
            (QUEUE_VECTOR, Some(queue), _) => {
                state.signals().set_vector(Source::Queue(queue), vector)
            }
            (.., Some(register)) => {
                state.write(register, value);
                self.place_doorbells(state);
            }
            _ => {}
        }
    }

    fn place_doorbells(&self, state: &mut DeviceState) {
        let bar = self.config.mapped_bar(self.doorbell_bar);
        state.place_doorbells(|queue| {
            let bar = bar.as_ref()?;
            let offset = match bar.space {
                Space::Memory => NOTIFY + queue * NOTIFY_STRIDE,
                Space::Ports => queue * u32::from(PORT_STRIDE),
            };
            let address = bar.range.start + u64::from(offset);
            // Any value will do, which lets KVM skip decoding an MMIO write on Intel.
            Some(Doorbell { space: bar.space, address, value: None })
        });
    }

    fn write_register(&mut self, structure: u32, offset: u32, data: &[u8]) {
        let mut state = sys::lock(&self.state);
        state.counters.register_accesses.add(1);
        match structure {
            COMMON => {
                for (at, field) in (offset..).step_by(4).zip(data.chunks(field_width(offset))) {
                    self.write_common(&mut state, at, value_of(field));
                }
            }
            DEVICE_CONFIG => state.write_config(offset.into(), data),
            MSIX_TABLE => check_routing(&state, self.msix.write_table(offset.into(), data)),
            _ => {}
        }
    }

    /// The BAR, the offset and the length that an access at `offset` of configuration space stands
    /// for (4.1.4.9).
    fn access_window(&self, offset: usize) -> Option<(u8, u64, usize)> {
        let field = |at| u32::from_le_bytes(self.config.get(self.access_capability + at));
        let [bar] = self.config.get(self.access_capability + CAP_BAR_FIELD);
        let length = field(CAP_LENGTH_FIELD);
        let usable = offset == self.access_capability + CAP_DATA_FIELD
            && matches!(bar, REGISTER_BAR | PORT_BAR)
            && matches!(length, 1 | 2 | 4);
        if usable { Some((bar, field(CAP_OFFSET_FIELD).into(), length as usize)) } else { None }
    }
}

/// An interrupt that cannot be routed would leave the driver waiting for ever.
fn check_routing(state: &DeviceState, routed: io::Result<()>) {
    if let Err(error) = routed {
        state.signals().demand_reset(format_args!("cannot route an interrupt: {error}"));
    }
}

fn add_structure(
    config: &mut ConfigSpace,
    kind: u8,
    bar: u8,
    offset: u32,
    length: u32,
    extra: Option<u32>,
) -> usize {
    let size = if extra.is_some() { 20 } else { 16 };
    let mut body = vec![size, kind, bar, 0, 0, 0];
    body.extend([offset, length].into_iter().chain(extra).flat_map(u32::to_le_bytes));
    config.add_capability(VENDOR_CAPABILITY, &body)
}

fn add_port_doorbells(config: &mut ConfigSpace, first_port: u16, queue_count: u16) {
    let size = (queue_count * PORT_STRIDE).next_power_of_two().max(MIN_PORT_BAR_SIZE);
    config.add_port_bar(PORT_BAR, first_port..first_port + size);
    add_structure(config, CAP_NOTIFY, PORT_BAR, 0, size.into(), Some(PORT_STRIDE.into()));
}

/// `region` must be aligned to the power of two that holds it (4.1.4.7).
fn add_shared_memory(config: &mut ConfigSpace, region: Range<u64>) {
    let len = region.end - region.start;
    config.add_prefetchable_bar(
        SHARED_MEMORY_BAR,
        region.start..region.start + len.next_power_of_two(),
    );
    let mut body = vec![24, CAP_SHARED_MEMORY, SHARED_MEMORY_BAR, 0, 0, 0];
    body.extend(
        [0, Half::Low.of(len), 0, Half::High.of(len)].into_iter().flat_map(u32::to_le_bytes),
    );
    config.add_capability(VENDOR_CAPABILITY, &body);
}

/// Splits an offset into the register BAR into its structure and the offset within that.
fn locate(offset: u64) -> (u32, u32) {
    let offset = u32::try_from(offset).unwrap_or(u32::MAX);
    (offset - offset % PAGE, offset % PAGE)
}

/// Drivers access the queue addresses by halves or whole; every other field is one access.
fn field_width(offset: u32) -> usize {
    if offset >= FIRST_QUEUE_ADDRESS { 4 } else { usize::MAX }
}

impl PciDevice for PciTransport {
    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        if let Some((bar, bar_offset, length)) = self.access_window(offset) {
            let mut value = [0; 4];
            self.read_bar(bar, bar_offset, &mut value[..length]);
            self.config.set(offset, &value);
        }
        self.config.read(offset, data);
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.config.write(offset, data);
        if let Some((bar, bar_offset, length)) = self.access_window(offset) {
            self.write_bar(bar, bar_offset, &self.config.get::<4>(offset)[..length]);
        }
        let mut state = sys::lock(&self.state);
        check_routing(&state, self.msix.config_changed(&self.config));
        self.place_doorbells(&mut state);
    }

    fn mapped_bars(&self) -> Vec<MappedBar> {
        [REGISTER_BAR, PORT_BAR].into_iter().filter_map(|bar| self.config.mapped_bar(bar)).collect()
    }

    fn read_bar(&mut self, bar: u8, offset: u64, data: &mut [u8]) {
        if bar == PORT_BAR {
            return;
        }
        let mut state = sys::lock(&self.state);
        state.counters.register_accesses.add(1);
        match locate(offset) {
            (COMMON, offset) => {
                for (at, field) in (offset..).step_by(4).zip(data.chunks_mut(field_width(offset))) {
                    read_from(&self.read_common(&mut state, at).to_le_bytes(), 0, field);
                }
            }
            // Reading the status clears it (4.1.4.5.1).
            (ISR, 0) => read_from(&[state.signals().acknowledge(u8::MAX)], 0, data),
            (DEVICE_CONFIG, offset) => state.read_config(offset.into(), data),
            (MSIX_TABLE, offset) => self.msix.read_table(offset.into(), data),
            (MSIX_PENDING, offset) => self.msix.read_pending(offset.into(), data),
            _ => {}
        }
    }

    fn doorbell_at(&mut self, bar: u8, offset: u64) -> Option<Arc<Notifier>> {
        let queue = match locate(offset) {
            _ if bar == PORT_BAR => offset / u64::from(PORT_STRIDE),
            (NOTIFY, offset) => (offset / NOTIFY_STRIDE).into(),
            _ => return None,
        };
        let mut state = sys::lock(&self.state);
        if bar != self.doorbell_bar {
            self.doorbell_bar = bar;
            self.place_doorbells(&mut state);
        }
        state.notifier(queue)
    }

    fn write_bar(&mut self, bar: u8, offset: u64, data: &[u8]) {
        // A doorbell comes here through the window in configuration space.
        if let Some(notifier) = self.doorbell_at(bar, offset) {
            notifier.kick();
        } else if bar == REGISTER_BAR {
            let (structure, offset) = locate(offset);
            self.write_register(structure, offset, data);
        }
    }
}
