//! What both transports do: status, feature negotiation, queue set-up and activation (3.1),
//! the configuration space (2.5), and suspension.

mod saved;

use std::io;
use std::sync::Arc;

pub(super) use saved::SavedVirtio;
use turnstile_sys::Event;
use turnstile_sys::descriptors::exhausted_limit;
use turnstile_sys::threads::StartFailureHandler;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueState;

use super::device::{Features, VirtioDevice};
use super::error::BrokenRing;
use super::ring::Ring;
use super::signals::{Delivery, Signals, Source};
use crate::GuestRam;
use crate::bus::read_from;
use crate::counters::{Counter, DeviceCounters};
use crate::hypervisor::{Doorbell, Hypervisor};
use crate::notifier::Notifier;

/// A register that both transports have, each at an offset of its own.
#[derive(Clone, Copy)]
pub(super) enum Register {
    DeviceFeaturesSelect,
    DeviceFeatures,
    DriverFeaturesSelect,
    DriverFeatures,
    Status,
    QueueSelect,
    QueueSize,
    QueueReady,
    QueueDescriptors(Half),
    QueueAvailable(Half),
    QueueUsed(Half),
}

/// One 32-bit half of a 64-bit value.
#[derive(Clone, Copy)]
pub(super) enum Half {
    Low = 0,
    High = 32,
}

impl Half {
    fn selected_by(selector: u32) -> Option<Self> {
        [Self::Low, Self::High].get(selector as usize).copied()
    }

    pub(super) fn of(self, value: u64) -> u32 {
        (value >> self as u32 & 0xffff_ffff) as u32
    }

    fn set(self, value: &mut u64, half: u32) {
        *value = *value & !(0xffff_ffff << self as u32) | u64::from(half) << self as u32;
    }
}

/// All that the driver has written. Plain data, apart from threads and descriptors.
struct Registers {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: Features,
    queue_select: u32,
    queues: Vec<QueueState>,
}

impl Registers {
    fn new(device: &dyn VirtioDevice) -> Self {
        let size = device.max_queue_size();
        let queue = QueueState { max_size: size, size, ..QueueState::default() };
        Self {
            status: 0,
            device_features_select: 0,
            driver_features_select: 0,
            driver_features: Features::default(),
            queue_select: 0,
            queues: vec![queue; device.queue_counters().len()],
        }
    }
}

/// A device, and what a transport keeps for it.
pub(super) struct DeviceState {
    device: Box<dyn VirtioDevice>,
    memory: GuestRam,
    registers: Registers,
    signals: Arc<Signals>,
    pub(super) counters: Arc<DeviceCounters>,
    notifiers: Vec<Arc<Notifier>>,
    pub(super) on_start_failure: Option<StartFailureHandler>,
    /// The configuration space as it was last seen, and how often it has been seen to change.
    config: Vec<u8>,
    config_generation: u32,
    is_suspended: bool,
    /// The rings with which a suspended device will be activated.
    parked_rings: Option<Vec<Ring>>,
    /// Whether the device comes from a snapshot, and has yet to be resumed.
    is_restored: bool,
}

impl DeviceState {
    pub(super) fn new(
        device: Box<dyn VirtioDevice>,
        memory: GuestRam,
        hypervisor: Arc<dyn Hypervisor>,
        delivery: Delivery,
    ) -> io::Result<Self> {
        let queues = device.queue_counters().len();
        let counters = DeviceCounters {
            register_accesses: Counter::default(),
            queues: device.queue_counters().to_vec(),
        };
        let mut notifiers = Vec::new();
        for _ in 0..queues {
            notifiers.push(Notifier::new(Arc::new(Event::new()?), Some(Arc::clone(&hypervisor))));
        }
        Ok(Self {
            counters: Arc::new(counters),
            registers: Registers::new(&*device),
            signals: Arc::new(Signals::new(device.name(), delivery)),
            config: device.config().into_owned(),
            config_generation: 0,
            is_suspended: false,
            parked_rings: None,
            is_restored: false,
            device,
            memory,
            notifiers,
            on_start_failure: None,
        })
    }

    pub(super) fn device(&self) -> &dyn VirtioDevice {
        &*self.device
    }

    pub(super) fn device_mut(&mut self) -> &mut dyn VirtioDevice {
        &mut *self.device
    }

    pub(super) fn signals(&self) -> &Signals {
        &self.signals
    }

    /// The selected queue's index, if there is such a queue.
    pub(super) fn selected_queue(&self) -> Option<u16> {
        let index = u16::try_from(self.registers.queue_select).ok()?;
        if usize::from(index) < self.notifiers.len() { Some(index) } else { None }
    }

    pub(super) fn read_config(&mut self, offset: u64, data: &mut [u8]) {
        self.refresh_config();
        read_from(&self.config, offset, data);
    }

    pub(super) fn write_config(&mut self, offset: u64, data: &[u8]) {
        let end = offset.saturating_add(data.len() as u64);
        if !data.is_empty() && end <= self.config.len() as u64 {
            self.device.write_config(offset, data);
            self.refresh_config();
        }
    }

    /// Differs between two reads if the configuration did, so that a driver can tell a torn read
    /// (2.5.2).
    pub(super) fn config_generation(&mut self) -> u32 {
        self.refresh_config();
        self.config_generation
    }

    /// Interrupts the driver if the configuration space has changed.
    pub(super) fn announce_config_change(&mut self) {
        if self.refresh_config() && self.is_live() {
            self.signals.raise(Source::Config);
        }
    }

    /// Returns whether the configuration space has changed since the last call.
    fn refresh_config(&mut self) -> bool {
        let config = self.device.config();
        let has_changed = *config != self.config;
        if has_changed {
            self.config = config.into_owned();
            self.config_generation = self.config_generation.wrapping_add(1);
        }
        has_changed
    }

    pub(super) fn read(&self, register: Register) -> u32 {
        let registers = &self.registers;
        let queue = registers.queues.get(registers.queue_select as usize);
        let queue = queue.copied().unwrap_or_default();
        let word = |selector, Features(bits)| Half::selected_by(selector).map_or(0, |h| h.of(bits));
        match register {
            Register::DeviceFeaturesSelect => registers.device_features_select,
            Register::DeviceFeatures => word(registers.device_features_select, self.offered()),
            Register::DriverFeaturesSelect => registers.driver_features_select,
            Register::DriverFeatures => {
                word(registers.driver_features_select, registers.driver_features)
            }
            Register::Status if self.signals.needs_reset() => {
                registers.status | VIRTIO_CONFIG_S_NEEDS_RESET
            }
            Register::Status => registers.status,
            Register::QueueSelect => registers.queue_select,
            Register::QueueSize => queue.size.into(),
            Register::QueueReady => queue.ready.into(),
            Register::QueueDescriptors(half) => half.of(queue.desc_table),
            Register::QueueAvailable(half) => half.of(queue.avail_ring),
            Register::QueueUsed(half) => half.of(queue.used_ring),
        }
    }

    pub(super) fn write(&mut self, register: Register, value: u32) {
        let negotiating = self.registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0;
        let registers = &mut self.registers;
        let queue = registers.queues.get_mut(registers.queue_select as usize);
        match (register, queue) {
            (Register::DeviceFeaturesSelect, _) => registers.device_features_select = value,
            (Register::DriverFeaturesSelect, _) => registers.driver_features_select = value,
            (Register::DriverFeatures, _) if negotiating => {
                if let Some(half) = Half::selected_by(registers.driver_features_select) {
                    half.set(&mut registers.driver_features.0, value);
                }
            }
            (Register::Status, _) if value == 0 => self.reset(),
            (Register::Status, _) => self.advance(value),
            (Register::QueueSelect, _) => registers.queue_select = value,
            // A ring copies these when it starts, and checks them then.
            (Register::QueueSize, Some(queue)) => queue.size = value.try_into().unwrap_or(0),
            (Register::QueueReady, Some(queue)) => queue.ready = value == 1,
            (Register::QueueDescriptors(half), Some(queue)) => {
                half.set(&mut queue.desc_table, value)
            }
            (Register::QueueAvailable(half), Some(queue)) => half.set(&mut queue.avail_ring, value),
            (Register::QueueUsed(half), Some(queue)) => half.set(&mut queue.used_ring, value),
            _ => {}
        }
    }

    /// What takes the notifications for `queue` that the hypervisor does not. It may serve the queue,
    /// so the caller lets go of the device first.
    pub(super) fn notifier(&self, queue: u64) -> Option<Arc<Notifier>> {
        self.notifiers.get(usize::try_from(queue).ok()?).cloned()
    }

    /// Has the hypervisor listen at `doorbell(queue)` while the device is live, and nowhere
    /// otherwise: a guest switches decoding off and on for each BAR that it sizes, and every
    /// change makes KVM wait for its readers.
    pub(super) fn place_doorbells(&mut self, doorbell: impl Fn(u32) -> Option<Doorbell>) {
        for (queue, notifier) in (0..).zip(&self.notifiers) {
            notifier.place(if self.is_live() { doorbell(queue) } else { None });
        }
    }

    /// Takes the rings from the device, and keeps them until [`Self::resume`].
    pub(super) fn suspend(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_suspended, true) || !self.is_live() {
            return Ok(());
        }
        let mut rings = self.device.suspend().inspect_err(|error| self.fail(error))?;
        rings.sort_by_key(Ring::index);
        for ring in &mut rings {
            // A thread that was polling has left its doorbell off.
            ring.arm_doorbell();
            ring.announce();
            ring.mark_dirty();
        }
        log::debug!("{}: suspended", self.device.name());
        self.parked_rings = Some(rings);
        Ok(())
    }

    /// A device that needs a reset stays stopped.
    pub(super) fn resume(&mut self) -> io::Result<()> {
        self.is_suspended = false;
        if std::mem::take(&mut self.is_restored) {
            self.repeat_notifications();
        }
        let Some(rings) = self.parked_rings.take() else { return Ok(()) };
        if self.signals.needs_reset() {
            log::warn!("{}: stays stopped until its driver resets it", self.device.name());
            return Ok(());
        }
        let accepted = self.registers.driver_features;
        self.device.activate(accepted, rings).inspect_err(|error| self.fail(error))?;
        log::debug!("{}: resumed", self.device.name());
        Ok(())
    }

    fn is_live(&self) -> bool {
        self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0
    }

    fn offered(&self) -> Features {
        Features(self.device.features().0 | self.device.ring_features().0).with(VIRTIO_F_VERSION_1)
    }

    /// Adds status bits: only a reset takes them away (2.1.1).
    fn advance(&mut self, bits: u32) {
        let mut added = bits & 0xff & !self.registers.status & !VIRTIO_CONFIG_S_NEEDS_RESET;
        let accepted = self.registers.driver_features;
        let offered = self.offered();
        if added & VIRTIO_CONFIG_S_FEATURES_OK != 0
            && (accepted.0 & !offered.0 != 0 || !accepted.has(VIRTIO_F_VERSION_1))
        {
            self.signals.log(format_args!(
                "refused the driver's features {:#x}; it offers {:#x}, and demands virtio 1",
                accepted.0, offered.0
            ));
            added &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        self.registers.status |= added;
        if added & VIRTIO_CONFIG_S_DRIVER_OK != 0
            && let Err(error) = self.activate()
        {
            self.fail(&error);
        }
    }

    fn activate(&mut self) -> io::Result<()> {
        if self.registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 {
            return Err(io::Error::other("the driver did not agree on features"));
        }
        let accepted = self.registers.driver_features;
        let queues = (0..).zip(&self.registers.queues).filter(|(_, queue)| queue.ready);
        let rings = queues.map(|(index, queue)| self.new_ring(index, *queue));
        let rings = rings.collect::<Result<Vec<_>, _>>()?;
        self.signals.log(format_args!(
            "the driver is ready, with {} of {} queues and the features {:#x} of {:#x}",
            rings.len(),
            self.notifiers.len(),
            accepted.0,
            self.offered().0
        ));
        if self.is_suspended {
            self.parked_rings = Some(rings);
            return Ok(());
        }
        self.device.activate(accepted, rings)
    }

    /// `index` must be that of a queue.
    fn new_ring(&self, index: u16, queue: QueueState) -> Result<Ring, BrokenRing> {
        let event_idx_enabled = self.registers.driver_features.has(VIRTIO_RING_F_EVENT_IDX);
        Ring::new(
            index,
            QueueState { event_idx_enabled, ..queue },
            self.memory.clone(),
            Arc::clone(&self.notifiers[usize::from(index)]),
            Arc::clone(&self.signals),
            Arc::clone(&self.device.queue_counters()[usize::from(index)]),
        )
    }

    /// Stops a device that could not be activated or suspended.
    pub(super) fn fail(&mut self, error: &io::Error) {
        self.device.reset();
        if let Some(counters) = self.device.queue_counters().first() {
            counters.record_error(error);
        }
        self.signals.demand_reset(format_args!("{error}"));
        if let Some(limit) = exhausted_limit(error)
            && let Some(handler) = &self.on_start_failure
        {
            handler(format!("{error}; check {limit}"));
        }
    }

    fn reset(&mut self) {
        if self.is_live() {
            self.signals.log(format_args!("reset by the driver"));
        }
        self.device.reset();
        self.parked_rings = None;
        self.signals.reset();
        self.registers = Registers::new(&*self.device);
    }
}
