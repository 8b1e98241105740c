//! What a virtio device implements.

use std::any::Any;
use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::ring::Ring;
use crate::counters::QueueCounters;
use crate::rate_limit::Limiter;

/// The most descriptors that a queue may have, unless its device says otherwise.
pub const MAX_QUEUE_SIZE: u16 = 256;

/// A set of feature bits (2.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    /// The features that a [`Ring`] implements.
    pub const RINGS: Self = Self(0).with(VIRTIO_RING_F_EVENT_IDX).with(VIRTIO_RING_F_INDIRECT_DESC);

    /// Adds feature number `bit` if `offered`.
    #[must_use]
    pub const fn with_if(self, bit: u32, offered: bool) -> Self {
        Self(self.0 | (offered as u64) << bit)
    }

    /// Adds feature number `bit`.
    #[must_use]
    pub const fn with(self, bit: u32) -> Self {
        self.with_if(bit, true)
    }

    /// Whether feature number `bit` is in the set.
    pub const fn has(self, bit: u32) -> bool {
        self.0 & 1 << bit != 0
    }
}

/// What sets one kind of virtio device apart from the others.
pub trait VirtioDevice: Any + Send {
    /// What logs call the device. The names of its threads start with this.
    fn name(&self) -> &str;

    /// The device ID (5).
    fn device_id(&self) -> u32;

    /// The features of this kind of device.
    fn features(&self) -> Features;

    /// The features of its rings.
    fn ring_features(&self) -> Features {
        Features::RINGS
    }

    /// The most descriptors that a queue may have.
    fn max_queue_size(&self) -> u16 {
        MAX_QUEUE_SIZE
    }

    /// The guest addresses of its shared memory region 0, if it has one (2.10).
    fn shared_memory(&self) -> Option<Range<u64>> {
        None
    }

    /// Whether another process serves its queues, and so raises its interrupts directly.
    fn is_served_elsewhere(&self) -> bool {
        false
    }

    /// The rate limits that can be changed while it runs, each with a suffix for the device's name.
    fn limiters(&self) -> Vec<(&'static str, Arc<Limiter>)> {
        Vec::new()
    }

    /// One set of counters for each queue, which is also how many queues there are.
    fn queue_counters(&self) -> &[Arc<QueueCounters>];

    /// The device's configuration space (2.5). The core notices changes, and keeps the generation.
    fn config(&self) -> Cow<'_, [u8]>;

    /// Takes the driver's write to the configuration space, within which `data` lies.
    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// Starts serving the queues that the driver enabled, or resumes after [`Self::suspend`].
    /// The rings are in the order of their indices, and may hold requests already.
    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()>;

    /// Answers or puts back every chain that was taken, and returns the rings, which are none if the
    /// device is not active. On return nothing touches the guest's memory. The device keeps all
    /// that the driver relies on, such as connections, until it is activated again or reset.
    fn suspend(&mut self) -> io::Result<Vec<Ring>>;

    /// What a suspended device's driver relies on, beyond the transport's registers and the rings.
    fn save(&self) -> io::Result<serde_json::Value> {
        Ok(serde_json::Value::Null)
    }

    /// Takes what [`Self::save`] gave in another VM. The device is new, and not yet activated.
    fn restore(&mut self, _state: serde_json::Value) -> io::Result<()> {
        Ok(())
    }

    /// Stops serving, and forgets the driver. On return nothing touches the guest's memory (2.4.1).
    fn reset(&mut self);
}
