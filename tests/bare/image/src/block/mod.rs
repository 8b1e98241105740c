//! The virtio-blk driver (virtio 1.2, 5.2), and the steps that use it.

pub mod journal;
pub mod load;
pub mod single;
mod slot;

use turnstile_bare_common::line::{self, Line};
use turnstile_bare_common::pattern::SECTOR_BYTES;
use turnstile_bare_common::step::Open;

use crate::boot::BootInfo;
use crate::console::print;
use crate::memory::Heap;
use crate::virtio::{Device, F_EVENT_IDX, Queue};

const DEVICE_ID: u16 = 2;

// Features (5.2.3).
const F_RO: u64 = 1 << 5;
const F_BLK_SIZE: u64 = 1 << 6;
const F_FLUSH: u64 = 1 << 9;
const F_MQ: u64 = 1 << 12;
const F_DISCARD: u64 = 1 << 13;
const F_WRITE_ZEROES: u64 = 1 << 14;

// `virtio_blk_config` (5.2.4).
const CAPACITY: u32 = 0;
const BLK_SIZE: u32 = 20;
const NUM_QUEUES: u32 = 34;

pub struct Disk {
    device: Device,
    options: Open,
    queue: Queue,
    description: line::Disk,
}

impl Disk {
    pub fn open(options: Open, boot: &BootInfo, heap: &mut Heap) -> Self {
        let device = Device::find(DEVICE_ID, options.disk, options.spare_bar, boot, heap)
            .unwrap_or_else(|| panic!("there is no disk {}", options.disk));
        let queue = initialise(&device, options, heap);
        let description = describe(&device);
        print(Line::Disk(description));
        Self { device, options, queue, description }
    }

    fn reset(&mut self, heap: &mut Heap) {
        self.queue = initialise(&self.device, self.options, heap);
    }
}

fn initialise(device: &Device, options: Open, heap: &mut Heap) -> Queue {
    let event_idx = if options.event_idx { F_EVENT_IDX } else { 0 };
    let wanted = F_RO | F_BLK_SIZE | F_FLUSH | F_MQ | F_DISCARD | F_WRITE_ZEROES | event_idx;
    device.initialise(wanted, options.queue, heap)
}

fn describe(device: &Device) -> line::Disk {
    let features = device.offered_features();
    let config = device.config();
    let has = |feature| features & feature != 0;
    line::Disk {
        transport: device.transport(),
        sectors: config.at(CAPACITY).read64(),
        block_bytes: if has(F_BLK_SIZE) { config.at(BLK_SIZE).read32() } else { SECTOR_BYTES },
        features,
        queues: if has(F_MQ) { config.at(NUM_QUEUES).read16() } else { 1 },
    }
}
