//! Virtio over MMIO (4.2.2).

use core::ops::Range;

use super::{Doorbell, Transport};
use crate::boot::BootInfo;
use crate::memory::{Heap, PAGE_BYTES};
use crate::register::Register;

const MAGIC_VALUE: u32 = 0x000;
const DEVICE_ID: u32 = 0x008;
const DEVICE_FEATURES: u32 = 0x010;
const DEVICE_FEATURES_SEL: u32 = 0x014;
const DRIVER_FEATURES: u32 = 0x020;
const DRIVER_FEATURES_SEL: u32 = 0x024;
const QUEUE_SEL: u32 = 0x030;
const QUEUE_NUM_MAX: u32 = 0x034;
const QUEUE_NUM: u32 = 0x038;
const QUEUE_READY: u32 = 0x044;
const QUEUE_NOTIFY: u32 = 0x050;
const STATUS: u32 = 0x070;
const QUEUE_AREAS: [u32; 3] = [0x080, 0x090, 0x0a0];
const SHM_SEL: u32 = 0x0ac;
const SHM_LEN: u32 = 0x0b0;
const SHM_BASE: u32 = 0x0b8;
const CONFIG: u32 = 0x100;

pub struct Mmio(Register);

impl Mmio {
    /// The `nth` device of type `device_id` among the `virtio_mmio.device=SIZE@0xBASE:IRQ`.
    pub fn find(device_id: u16, nth: usize, boot: &BootInfo, heap: &mut Heap) -> Option<Self> {
        boot.arguments("virtio_mmio.device=")
            .map(|device| parse_base(device).unwrap_or_else(|| panic!("no address in `{device}`")))
            .inspect(|&base| heap.map(base..base + u64::from(PAGE_BYTES)))
            .map(Register::Memory)
            .filter(|base| base.at(MAGIC_VALUE).read32() == u32::from_le_bytes(*b"virt"))
            .filter(|base| base.at(DEVICE_ID).read32() == device_id.into())
            .nth(nth)
            .map(Self)
    }
}

fn parse_base(device: &str) -> Option<u64> {
    let (base, _) = device.split_once("@0x")?.1.split_once(':')?;
    u64::from_str_radix(base, 16).ok()
}

impl Transport for Mmio {
    fn status(&self) -> u8 {
        self.0.at(STATUS).read32().to_le_bytes()[0]
    }

    fn set_status(&self, status: u8) {
        self.0.at(STATUS).write32(status.into());
    }

    fn device_features(&self, word: u32) -> u32 {
        self.0.at(DEVICE_FEATURES_SEL).write32(word);
        self.0.at(DEVICE_FEATURES).read32()
    }

    fn set_driver_features(&self, word: u32, features: u32) {
        self.0.at(DRIVER_FEATURES_SEL).write32(word);
        self.0.at(DRIVER_FEATURES).write32(features);
    }

    fn select_queue(&self, index: u16) -> (u16, Doorbell) {
        self.0.at(QUEUE_SEL).write32(index.into());
        let max_size = self.0.at(QUEUE_NUM_MAX).read32().try_into().unwrap_or(u16::MAX);
        (max_size, Doorbell::Mmio(self.0.at(QUEUE_NOTIFY)))
    }

    fn enable_queue(&self, size: u16, areas: [u64; 3]) {
        self.0.at(QUEUE_NUM).write32(size.into());
        for (register, address) in QUEUE_AREAS.into_iter().zip(areas) {
            self.0.at(register).write64(address);
        }
        self.0.at(QUEUE_READY).write32(1);
    }

    fn config(&self) -> Register {
        self.0.at(CONFIG)
    }

    fn shared_memory(&self, id: u8) -> Option<Range<u64>> {
        self.0.at(SHM_SEL).write32(id.into());
        let start = self.0.at(SHM_BASE).read64();
        let bytes = self.0.at(SHM_LEN).read64();
        if bytes == u64::MAX { None } else { Some(start..start + bytes) }
    }
}
