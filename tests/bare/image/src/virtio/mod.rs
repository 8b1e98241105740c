//! A virtio 1.x driver. Section numbers are those of the 1.2 specification.

mod device;
mod mmio;
mod pci;
mod queue;

use core::ops::Range;

pub use device::Device;
pub use queue::{Descriptor, INDIRECT_TABLE_BYTES, Queue, Used};

use crate::memory::Heap;
use crate::register::{Register, halves};

pub const F_INDIRECT_DESC: u64 = 1 << 28;
pub const F_EVENT_IDX: u64 = 1 << 29;
const F_VERSION_1: u64 = 1 << 32;

// Device status (2.1).
const ACKNOWLEDGE: u8 = 1;
const DRIVER: u8 = 2;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;

/// Where a queue's notifications go.
#[derive(Clone, Copy)]
pub enum Doorbell {
    Mmio(Register),
    Pci(Register),
}

impl Doorbell {
    pub fn ring(self, queue: u16) {
        match self {
            Self::Mmio(register) => register.write32(queue.into()),
            Self::Pci(register) => register.write16(queue),
        }
    }
}

pub trait Transport {
    fn status(&self) -> u8;
    fn set_status(&self, status: u8);
    /// The `word`th 32 bits of the features on offer.
    fn device_features(&self, word: u32) -> u32;
    fn set_driver_features(&self, word: u32, features: u32);
    /// Returns the queue's greatest size, and its doorbell.
    fn select_queue(&self, index: u16) -> (u16, Doorbell);
    /// Enables the selected queue, given its descriptor table, available ring and used ring.
    fn enable_queue(&self, size: u16, areas: [u64; 3]);
    /// The start of the device-specific configuration.
    fn config(&self) -> Register;
    /// The addresses of a shared memory region (2.10), if the device has it.
    fn shared_memory(&self, id: u8) -> Option<Range<u64>>;

    fn offered_features(&self) -> u64 {
        u64::from(self.device_features(0)) | u64::from(self.device_features(1)) << 32
    }

    /// Resets the device and brings it up (3.1.1), with those `wanted` features that it offers and
    /// with the queues up to `last_queue`, which is returned.
    fn initialise(&self, wanted: u64, last_queue: u16, heap: &mut Heap) -> Queue {
        let features = self.negotiate(wanted);
        for index in 0..last_queue {
            self.enable(index, features, heap);
        }
        let queue = self.enable(last_queue, features, heap);
        self.start();
        queue
    }

    /// Resets the device, and agrees on those `wanted` features that it offers.
    fn negotiate(&self, wanted: u64) -> u64 {
        self.set_status(0);
        while self.status() != 0 {}
        self.set_status(ACKNOWLEDGE);
        self.set_status(ACKNOWLEDGE | DRIVER);

        let features = self.offered_features() & (wanted | F_VERSION_1);
        assert!(features & F_VERSION_1 != 0, "the device is a legacy one");
        for (word, half) in (0..).zip(halves(features)) {
            self.set_driver_features(word, half);
        }
        self.set_status(ACKNOWLEDGE | DRIVER | FEATURES_OK);
        assert!(self.status() & FEATURES_OK != 0, "the device refuses features {features:#x}");
        features
    }

    fn enable(&self, index: u16, features: u64, heap: &mut Heap) -> Queue {
        let (max_size, doorbell) = self.select_queue(index);
        assert!(max_size != 0, "the device has no queue {index}");
        let queue = Queue::new(index, max_size, doorbell, features & F_EVENT_IDX != 0, heap);
        self.enable_queue(queue.size(), queue.areas());
        queue
    }

    fn start(&self) {
        self.set_status(ACKNOWLEDGE | DRIVER | FEATURES_OK | DRIVER_OK);
    }
}
