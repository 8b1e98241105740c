//! What both transports do: status, feature negotiation, queue set-up and activation (3.1).

use std::io;
use std::sync::Arc;

use turnstile_sys::Event;
use turnstile_sys::descriptors::exhausted_limit;
use turnstile_sys::threads::StartFailureHandler;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueState;

use super::signals::{Delivery, Signals};
use super::{Features, Ring, VirtioDevice};
use crate::GuestRam;
use crate::bus::read_from;
use crate::counters::{Counter, DeviceCounters};
use crate::hypervisor::{Doorbell, Hypervisor};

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
        let (queues, size) = (device.queue_counters().len(), device.max_queue_size());
        let queue = QueueState { max_size: size, size, ..QueueState::default() };
        Self {
            status: 0,
            device_features_select: 0,
            driver_features_select: 0,
            driver_features: Features::default(),
            queue_select: 0,
            queues: vec![queue; queues],
        }
    }
}

/// A device, and what a transport keeps for it.
pub(super) struct DeviceState {
    device: Box<dyn VirtioDevice>,
    memory: GuestRam,
    hypervisor: Arc<dyn Hypervisor>,
    registers: Registers,
    signals: Arc<Signals>,
    pub(super) counters: Arc<DeviceCounters>,
    kicks: Vec<Arc<Event>>,
    /// Where the hypervisor listens for each of the first queues' kicks.
    doorbells: Vec<Doorbell>,
    pub(super) on_start_failure: Option<StartFailureHandler>,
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
        Ok(Self {
            counters: Arc::new(counters),
            registers: Registers::new(&*device),
            device,
            memory,
            hypervisor,
            signals: Arc::new(Signals::new(delivery)?),
            kicks: (0..queues).map(|_| Event::new().map(Arc::new)).collect::<Result<_, _>>()?,
            doorbells: Vec::new(),
            on_start_failure: None,
        })
    }

    pub(super) fn device(&self) -> &dyn VirtioDevice {
        &*self.device
    }

    pub(super) fn signals(&self) -> &Signals {
        &self.signals
    }

    /// The selected queue's index, if there is such a queue.
    pub(super) fn selected_queue(&self) -> Option<u16> {
        let index = u16::try_from(self.registers.queue_select).ok()?;
        (usize::from(index) < self.kicks.len()).then_some(index)
    }

    pub(super) fn read_config(&self, offset: u64, data: &mut [u8]) {
        read_from(&self.device.config(), offset, data);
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

    /// Takes a notification that the hypervisor did not.
    pub(super) fn kick(&self, queue: u64) {
        if let Some(kick) = usize::try_from(queue).ok().and_then(|queue| self.kicks.get(queue)) {
            kick.raise();
        }
    }

    /// Has the hypervisor listen at `doorbell(queue)` while the device is live, and nowhere
    /// otherwise: a guest switches decoding off and on for each BAR that it sizes, and every
    /// change makes KVM wait for its readers.
    pub(super) fn place_doorbells(&mut self, doorbell: impl Fn(u32) -> Option<Doorbell>) {
        let live = self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        let queues = (0..).take(if live { self.kicks.len() } else { 0 });
        if queues.clone().map_while(&doorbell).eq(self.doorbells.iter().copied()) {
            return;
        }
        // A failure is the guest's doing, by overlapping two BARs. It costs speed alone, since
        // the write then arrives at `kick`.
        for (old, kick) in self.doorbells.drain(..).zip(&self.kicks) {
            let _ = self.hypervisor.detach_doorbell(old, kick);
        }
        for (new, kick) in queues.map_while(doorbell).zip(&self.kicks) {
            let _ = self.hypervisor.attach_doorbell(new, kick);
            self.doorbells.push(new);
        }
    }

    fn offered(&self) -> Features {
        Features(self.device.features().0 | self.device.ring_features().0).with(VIRTIO_F_VERSION_1)
    }

    /// Adds status bits: only a reset takes them away (2.1.1).
    fn advance(&mut self, bits: u32) {
        let mut added = bits & 0xff & !self.registers.status & !VIRTIO_CONFIG_S_NEEDS_RESET;
        let accepted = self.registers.driver_features;
        if accepted.0 & !self.offered().0 != 0 || !accepted.has(VIRTIO_F_VERSION_1) {
            added &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        self.registers.status |= added;
        if added & VIRTIO_CONFIG_S_DRIVER_OK != 0
            && let Err(error) = self.activate()
        {
            self.device.reset();
            if let Some(counters) = self.device.queue_counters().first() {
                counters.record_error(&error);
            }
            self.signals.demand_reset();
            if let Some(limit) = exhausted_limit(&error)
                && let Some(handler) = &self.on_start_failure
            {
                handler(format!("{error}; check {limit}"));
            }
        }
    }

    fn activate(&mut self) -> io::Result<()> {
        if self.registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 {
            return Err(io::Error::other("the driver did not agree on features"));
        }
        let accepted = self.registers.driver_features;
        let queues = (0..).zip(&self.registers.queues).filter(|(_, queue)| queue.ready);
        let rings = queues.map(|(index, queue)| {
            Ring::new(
                index,
                QueueState { event_idx_enabled: accepted.has(VIRTIO_RING_F_EVENT_IDX), ..*queue },
                self.memory.clone(),
                Arc::clone(&self.kicks[usize::from(index)]),
                Arc::clone(&self.signals),
                Arc::clone(&self.device.queue_counters()[usize::from(index)]),
            )
        });
        let rings = rings.collect::<Result<_, _>>().map_err(io::Error::other)?;
        self.device.activate(accepted, rings)
    }

    fn reset(&mut self) {
        self.device.reset();
        self.signals.reset();
        self.registers = Registers::new(&*self.device);
    }
}
