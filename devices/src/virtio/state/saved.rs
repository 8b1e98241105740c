//! What a snapshot holds of a virtio device, whatever its transport.

use std::io;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_FEATURES_OK;
use virtio_queue::QueueState;

use super::{DeviceState, Registers};
use crate::virtio::device::Features;
use crate::virtio::signals::{CONFIG_CHANGE, SavedSignals, Source};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::virtio) struct SavedVirtio {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<SavedQueue>,
    signals: SavedSignals,
    config_generation: u32,
    /// What [`VirtioDevice::save`](crate::virtio::VirtioDevice::save) gave.
    device: serde_json::Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedQueue {
    size: u16,
    ready: bool,
    descriptors: u64,
    available_ring: u64,
    used_ring: u64,
    /// `None` unless the device was serving the queue.
    position: Option<Position>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Position {
    next_available: u16,
    next_used: u16,
}

impl SavedVirtio {
    pub(in crate::virtio) fn has_requests_in_flight(&self) -> bool {
        let mut positions = self.queues.iter().filter_map(|queue| queue.position);
        positions.any(|position| position.next_available != position.next_used)
    }
}

impl DeviceState {
    /// The device must be suspended.
    pub(in crate::virtio) fn save(&self) -> io::Result<SavedVirtio> {
        let registers = &self.registers;
        let rings = self.parked_rings.as_deref().unwrap_or_default();
        let save_queue = |(index, queue): (u16, &QueueState)| SavedQueue {
            size: queue.size,
            ready: queue.ready,
            descriptors: queue.desc_table,
            available_ring: queue.avail_ring,
            used_ring: queue.used_ring,
            position: rings.iter().find(|ring| ring.index() == index).map(|ring| Position {
                next_available: ring.next_available(),
                next_used: ring.next_used(),
            }),
        };
        Ok(SavedVirtio {
            status: registers.status,
            device_features_select: registers.device_features_select,
            driver_features_select: registers.driver_features_select,
            driver_features: registers.driver_features.0,
            queue_select: registers.queue_select,
            queues: (0..).zip(&registers.queues).map(save_queue).collect(),
            signals: self.signals.save(),
            config_generation: self.config_generation,
            device: self.device.save()?,
        })
    }

    /// Gives a new device the state of a saved one, and leaves it suspended.
    pub(in crate::virtio) fn restore(&mut self, saved: &SavedVirtio) -> io::Result<()> {
        let queue_count = self.notifiers.len();
        if saved.queues.len() != queue_count {
            let had = saved.queues.len();
            return Err(io::Error::other(format!("it had {had} queues, and has {queue_count}")));
        }
        self.device.restore(saved.device.clone())?;
        let missing = saved.driver_features & !self.offered().0;
        if saved.status & VIRTIO_CONFIG_S_FEATURES_OK != 0 && missing != 0 {
            let bit = missing.trailing_zeros();
            let problem = format!("the guest uses its feature {bit}, which it lacks on this host");
            return Err(io::Error::other(problem));
        }

        let restore_queue = |queue: &SavedQueue| QueueState {
            max_size: self.device.max_queue_size(),
            size: queue.size,
            ready: queue.ready,
            desc_table: queue.descriptors,
            avail_ring: queue.available_ring,
            used_ring: queue.used_ring,
            ..QueueState::default()
        };
        self.registers = Registers {
            status: saved.status,
            device_features_select: saved.device_features_select,
            driver_features_select: saved.driver_features_select,
            driver_features: Features(saved.driver_features),
            queue_select: saved.queue_select,
            queues: saved.queues.iter().map(restore_queue).collect(),
        };
        self.signals.restore(&saved.signals);
        self.config = self.device.config().into_owned();
        self.config_generation = saved.config_generation;
        self.is_suspended = true;
        self.is_restored = true;

        let mut rings = Vec::new();
        for ((index, queue), saved) in (0..).zip(&self.registers.queues).zip(&saved.queues) {
            if let Some(Position { next_available, next_used }) = saved.position {
                let queue = QueueState { next_avail: next_available, next_used, ..*queue };
                rings.push(self.new_ring(index, queue)?);
            }
        }
        if self.is_live() && !rings.is_empty() {
            self.parked_rings = Some(rings);
        }
        Ok(())
    }

    /// A snapshot has no eventfd, and so no doorbell or interrupt that was on its way. One too many
    /// does no harm (2.7.7.1).
    pub(super) fn repeat_notifications(&self) {
        for ring in self.parked_rings.iter().flatten() {
            self.signals.raise(Source::Queue(ring.index()));
            if ring.has_work() {
                ring.kick_event().raise();
            }
        }
        if self.signals.status() & CONFIG_CHANGE != 0 {
            self.signals.raise(Source::Config);
        }
    }
}
