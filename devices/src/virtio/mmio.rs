//! virtio over MMIO (4.2).

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use turnstile_sys::threads::StartFailureHandler;
use turnstile_sys::{self as sys, Event};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Address, GuestAddress};

use super::device::VirtioDevice;
use super::handle::VirtioHandle;
use super::signals::{Delivery, USED_BUFFER};
use super::state::{DeviceState, Half, Register, SavedVirtio};
use crate::GuestRam;
use crate::bus::{BusDevice, Space, value_of};
use crate::counters::DeviceCounters;
use crate::hypervisor::{Doorbell, Gsi, Hypervisor};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"TRNS");

/// A virtio device behind a page of registers and one interrupt line.
pub struct MmioTransport {
    state: Arc<Mutex<DeviceState>>,
    base: GuestAddress,
    selected_region: AtomicU32,
}

/// What a snapshot holds of an [`MmioTransport`] and its device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedMmio {
    selected_region: u32,
    virtio: SavedVirtio,
}

impl SavedMmio {
    /// Whether the device had taken requests that it had yet to answer.
    pub fn has_requests_in_flight(&self) -> bool {
        self.virtio.has_requests_in_flight()
    }
}

impl MmioTransport {
    /// How much address space a device takes.
    pub const SIZE: u64 = 0x1000;

    /// Wraps `device`, which the caller puts on the bus at `base`.
    pub fn new(
        device: Box<dyn VirtioDevice>,
        memory: GuestRam,
        hypervisor: Arc<dyn Hypervisor>,
        base: GuestAddress,
        gsi: Gsi,
    ) -> io::Result<Self> {
        let line = Event::new()?;
        hypervisor.attach_interrupt(gsi, &line)?;
        let state = DeviceState::new(device, memory, hypervisor, Delivery::Line(line))?;
        let state = Arc::new(Mutex::new(state));
        Ok(Self { state, base, selected_region: AtomicU32::new(0) })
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
    pub fn save(&self) -> io::Result<SavedMmio> {
        let selected_region = self.selected_region.load(Ordering::Relaxed);
        Ok(SavedMmio { selected_region, virtio: sys::lock(&self.state).save()? })
    }

    /// Gives a new device the state of a saved one, and leaves it suspended.
    pub fn restore(&self, saved: &SavedMmio) -> io::Result<()> {
        let mut state = sys::lock(&self.state);
        state.restore(&saved.virtio)?;
        self.selected_region.store(saved.selected_region, Ordering::Relaxed);
        self.place_doorbells(&mut state);
        Ok(())
    }

    fn place_doorbells(&self, state: &mut DeviceState) {
        let address = self.base.unchecked_add(VIRTIO_MMIO_QUEUE_NOTIFY.into()).0;
        state.place_doorbells(|queue| {
            Some(Doorbell { space: Space::Memory, address, value: Some(queue) })
        });
    }
}

fn shared_register(offset: u32) -> Option<Register> {
    Some(match offset {
        VIRTIO_MMIO_DEVICE_FEATURES => Register::DeviceFeatures,
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => Register::DeviceFeaturesSelect,
        VIRTIO_MMIO_DRIVER_FEATURES => Register::DriverFeatures,
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => Register::DriverFeaturesSelect,
        VIRTIO_MMIO_QUEUE_SEL => Register::QueueSelect,
        VIRTIO_MMIO_QUEUE_NUM => Register::QueueSize,
        VIRTIO_MMIO_QUEUE_READY => Register::QueueReady,
        VIRTIO_MMIO_STATUS => Register::Status,
        VIRTIO_MMIO_QUEUE_DESC_LOW => Register::QueueDescriptors(Half::Low),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => Register::QueueDescriptors(Half::High),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => Register::QueueAvailable(Half::Low),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Register::QueueAvailable(Half::High),
        VIRTIO_MMIO_QUEUE_USED_LOW => Register::QueueUsed(Half::Low),
        VIRTIO_MMIO_QUEUE_USED_HIGH => Register::QueueUsed(Half::High),
        _ => return None,
    })
}

impl BusDevice for MmioTransport {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut state = sys::lock(&self.state);
        state.counters.register_accesses.add(1);
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            return state.read_config(offset, data);
        }
        // Registers take 32-bit accesses alone (4.2.2.2).
        let (Ok(offset), 4) = (u32::try_from(offset), data.len()) else { return };
        let (region_start, region_len) = match state.device().shared_memory() {
            Some(range) if self.selected_region.load(Ordering::Relaxed) == 0 => {
                (range.start, range.end - range.start)
            }
            // All ones: there is no such region.
            _ => (u64::MAX, u64::MAX),
        };
        let value = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => state.device().device_id(),
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_QUEUE_NUM_MAX if state.selected_queue().is_some() => {
                state.device().max_queue_size().into()
            }
            // A server raises the line without setting the bit. A driver may look in vain (2.7.7.1).
            VIRTIO_MMIO_INTERRUPT_STATUS if state.device().is_served_elsewhere() => {
                (state.signals().status() | USED_BUFFER).into()
            }
            VIRTIO_MMIO_INTERRUPT_STATUS => state.signals().status().into(),
            VIRTIO_MMIO_CONFIG_GENERATION => state.config_generation(),
            VIRTIO_MMIO_SHM_LEN_LOW => Half::Low.of(region_len),
            VIRTIO_MMIO_SHM_LEN_HIGH => Half::High.of(region_len),
            VIRTIO_MMIO_SHM_BASE_LOW => Half::Low.of(region_start),
            VIRTIO_MMIO_SHM_BASE_HIGH => Half::High.of(region_start),
            _ => shared_register(offset).map_or(0, |register| state.read(register)),
        };
        data.copy_from_slice(&value.to_le_bytes());
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let mut state = sys::lock(&self.state);
        if (offset, data.len()) == (VIRTIO_MMIO_QUEUE_NOTIFY.into(), 4) {
            if let Some(notifier) = state.notifier(value_of(data).into()) {
                drop(state);
                notifier.kick();
            }
            return;
        }
        state.counters.register_accesses.add(1);
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            return state.write_config(offset, data);
        }
        let (Ok(offset), 4) = (u32::try_from(offset), data.len()) else { return };
        if offset == VIRTIO_MMIO_INTERRUPT_ACK {
            state.signals().acknowledge(data[0]);
        } else if offset == VIRTIO_MMIO_SHM_SEL {
            self.selected_region.store(value_of(data), Ordering::Relaxed);
        } else if let Some(register) = shared_register(offset) {
            state.write(register, value_of(data));
            self.place_doorbells(&mut state);
        }
    }
}
