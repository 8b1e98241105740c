//! virtio 1.x. Section numbers are those of the 1.2 specification.
//!
//! A device implements [`VirtioDevice`] once. A transport, [`MmioTransport`] or [`PciTransport`],
//! shows it to the guest, and hands it a [`Ring`] for each queue when the driver is ready.

pub mod block;
mod chain;
pub mod fs;
mod mmio;
pub mod net;
mod pci;
pub mod pmem;
mod poll;
mod ring;
pub mod rng;
mod signals;
mod sleep;
mod state;
pub mod vsock;

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;

pub use chain::{Buffers, Chain};
pub use mmio::MmioTransport;
pub use pci::PciTransport;
pub use poll::Poller;
pub use ring::{BrokenRing, Ring};

use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::counters::QueueCounters;
use crate::rate_limit::Limiter;

/// The most descriptors that a queue may have, unless its device says otherwise.
pub const MAX_QUEUE_SIZE: u16 = 256;

/// A set of feature bits (2.2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    /// Those that a [`Ring`] implements.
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
pub trait VirtioDevice: Send {
    /// The device ID (5).
    fn device_id(&self) -> u16;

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

    /// Whether another process serves its queues, and so raises interrupts behind our back.
    fn is_served_elsewhere(&self) -> bool {
        false
    }

    /// Those that can be changed while it runs, each with what it adds to the device's ID.
    fn limiters(&self) -> Vec<(&'static str, Arc<Limiter>)> {
        Vec::new()
    }

    /// One set of counters for each queue, which is also how many queues there are.
    fn queue_counters(&self) -> &[Arc<QueueCounters>];

    /// The device's configuration space (2.5).
    fn config(&self) -> Cow<'_, [u8]>;

    /// Changes whenever [`Self::config`] does, so that a driver can tell a torn read (2.5.2).
    fn config_generation(&self) -> u32 {
        0
    }

    /// Starts serving the queues that the driver enabled.
    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()>;

    /// Stops serving. On return nothing touches the guest's memory any more (2.4.1).
    fn reset(&mut self);
}
