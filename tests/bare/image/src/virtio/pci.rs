//! Virtio over PCI (4.1), on bus 0, with the BARs where the VMM put them.

use core::iter;
use core::ops::Range;

use super::{Doorbell, Transport};
use crate::memory::Heap;
use crate::register::Register;

// Configuration mechanism 1 and the type 0 header (PCI Local Bus 3.0, 3.2.2.3.2 and 6.1).
const CONFIG_ADDRESS: Register = Register::Port(0xcf8);
const CONFIG_DATA: Register = Register::Port(0xcfc);
const CONFIG_ENABLE: u32 = 1 << 31;
const SLOTS: u32 = 32;
const IDS: u8 = 0x00;
const COMMAND: u8 = 0x04;
const BAR0: u8 = 0x10;
const CAPABILITIES: u8 = 0x34;
const DECODE_AND_MASTER: u16 = 0b111;
const BAR_IO: u32 = 0b001;
const BAR_64_BIT: u32 = 0b100;
const VENDOR_CAPABILITY: u8 = 0x09;

// Discovery (4.1.2) and `virtio_pci_cap` (4.1.4).
const VIRTIO_VENDOR: u32 = 0x1af4;
const FIRST_MODERN_DEVICE: u32 = 0x1040;
const COMMON_CFG: u8 = 1;
const NOTIFY_CFG: u8 = 2;
const DEVICE_CFG: u8 = 4;
const SHARED_MEMORY_CFG: u8 = 8;
const CAP_BAR: u8 = 4;
const CAP_OFFSET: u8 = 8;
const CAP_LENGTH: u8 = 12;
const CAP_NOTIFY_MULTIPLIER: u8 = 16;
// `virtio_pci_cap64`.
const CAP_OFFSET_HIGH: u8 = 16;
const CAP_LENGTH_HIGH: u8 = 20;

// `virtio_pci_common_cfg` (4.1.4.3).
const DEVICE_FEATURE_SELECT: u32 = 0x00;
const DEVICE_FEATURE: u32 = 0x04;
const DRIVER_FEATURE_SELECT: u32 = 0x08;
const DRIVER_FEATURE: u32 = 0x0c;
const DEVICE_STATUS: u32 = 0x14;
const QUEUE_SELECT: u32 = 0x16;
const QUEUE_SIZE: u32 = 0x18;
const QUEUE_MSIX_VECTOR: u32 = 0x1a;
const QUEUE_ENABLE: u32 = 0x1c;
const QUEUE_NOTIFY_OFF: u32 = 0x1e;
const QUEUE_AREAS: [u32; 3] = [0x20, 0x28, 0x30];

/// The configuration space of function 0 in a slot.
struct Slot(u32);

impl Slot {
    fn select(&self, offset: u8) -> Register {
        CONFIG_ADDRESS.write32(CONFIG_ENABLE | self.0 << 11 | u32::from(offset));
        CONFIG_DATA
    }

    fn read(&self, offset: u8) -> u32 {
        self.select(offset).read32()
    }

    /// The offsets of the virtio capabilities of that type.
    fn capabilities(&self, wanted: u8) -> impl Iterator<Item = u8> {
        let [mut next, ..] = self.read(CAPABILITIES).to_le_bytes();
        iter::from_fn(move || {
            while next != 0 {
                let offset = next;
                let (id, cfg_type);
                [id, next, _, cfg_type] = self.read(offset).to_le_bytes();
                if (id, cfg_type) == (VENDOR_CAPABILITY, wanted) {
                    return Some(offset);
                }
            }
            None
        })
    }

    fn capability(&self, wanted: u8) -> u8 {
        let first = self.capabilities(wanted).next();
        first.unwrap_or_else(|| panic!("slot {} has no virtio capability of type {wanted}", self.0))
    }

    /// Gives the BAR that a capability points to an address, unless it has one.
    fn place_bar(&self, capability: u8, address: u32) {
        let [index, ..] = self.read(capability + CAP_BAR).to_le_bytes();
        let bar = BAR0 + 4 * index;
        if self.read(bar) & !0xf == 0 {
            self.select(bar).write32(address);
        }
    }

    /// Maps the structure that a capability points to.
    fn structure(&self, capability: u8, heap: &mut Heap) -> Register {
        let [index, ..] = self.read(capability + CAP_BAR).to_le_bytes();
        let offset = self.read(capability + CAP_OFFSET);
        let bar = self.read(BAR0 + 4 * index);
        if bar & BAR_IO != 0 {
            return Register::Port(0).at((bar & !0b11) + offset);
        }
        let start = self.memory_bar(index) + u64::from(offset);
        heap.map(start..start + u64::from(self.read(capability + CAP_LENGTH)));
        Register::Memory(start)
    }

    fn memory_bar(&self, index: u8) -> u64 {
        let bar = self.read(BAR0 + 4 * index);
        let high = if bar & BAR_64_BIT != 0 { self.read(BAR0 + 4 * index + 4) } else { 0 };
        let base = u64::from(high) << 32 | u64::from(bar & !0xf);
        assert!(base != 0, "BAR {index} of slot {} has no address", self.0);
        base
    }
}

pub struct Pci {
    slot: Slot,
    common: Register,
    notify: Register,
    notify_multiplier: u32,
    config: Register,
    /// The MSI-X vector of every queue.
    pub vector: Option<u16>,
}

impl Pci {
    /// The `nth` modern device of type `device_id`. If nothing has placed its registers they go to
    /// `spare_bar`, unless that is 0.
    pub fn find(device_id: u16, nth: usize, spare_bar: u32, heap: &mut Heap) -> Option<Self> {
        let ids = (FIRST_MODERN_DEVICE + u32::from(device_id)) << 16 | VIRTIO_VENDOR;
        let slot = (0..SLOTS).map(Slot).filter(|slot| slot.read(IDS) == ids).nth(nth)?;
        if spare_bar != 0 {
            slot.place_bar(slot.capability(COMMON_CFG), spare_bar);
        }
        slot.select(COMMAND).write16(DECODE_AND_MASTER);
        let notify = slot.capability(NOTIFY_CFG);
        Some(Self {
            common: slot.structure(slot.capability(COMMON_CFG), heap),
            notify: slot.structure(notify, heap),
            notify_multiplier: slot.read(notify + CAP_NOTIFY_MULTIPLIER),
            config: slot.structure(slot.capability(DEVICE_CFG), heap),
            slot,
            vector: None,
        })
    }
}

impl Transport for Pci {
    fn status(&self) -> u8 {
        self.common.at(DEVICE_STATUS).read8()
    }

    fn set_status(&self, status: u8) {
        self.common.at(DEVICE_STATUS).write8(status);
    }

    fn device_features(&self, word: u32) -> u32 {
        self.common.at(DEVICE_FEATURE_SELECT).write32(word);
        self.common.at(DEVICE_FEATURE).read32()
    }

    fn set_driver_features(&self, word: u32, features: u32) {
        self.common.at(DRIVER_FEATURE_SELECT).write32(word);
        self.common.at(DRIVER_FEATURE).write32(features);
    }

    fn select_queue(&self, index: u16) -> (u16, Doorbell) {
        self.common.at(QUEUE_SELECT).write16(index);
        let offset = u32::from(self.common.at(QUEUE_NOTIFY_OFF).read16()) * self.notify_multiplier;
        (self.common.at(QUEUE_SIZE).read16(), Doorbell::Pci(self.notify.at(offset)))
    }

    fn enable_queue(&self, size: u16, areas: [u64; 3]) {
        self.common.at(QUEUE_SIZE).write16(size);
        for (register, address) in QUEUE_AREAS.into_iter().zip(areas) {
            self.common.at(register).write64(address);
        }
        if let Some(vector) = self.vector {
            self.common.at(QUEUE_MSIX_VECTOR).write16(vector);
        }
        self.common.at(QUEUE_ENABLE).write16(1);
    }

    fn config(&self) -> Register {
        self.config
    }

    fn shared_memory(&self, wanted: u8) -> Option<Range<u64>> {
        self.slot.capabilities(SHARED_MEMORY_CFG).find_map(|capability| {
            let field = |offset| u64::from(self.slot.read(capability + offset));
            let [bar, id, ..] = self.slot.read(capability + CAP_BAR).to_le_bytes();
            let offset = field(CAP_OFFSET_HIGH) << 32 | field(CAP_OFFSET);
            let start = self.slot.memory_bar(bar) + offset;
            if id != wanted {
                return None;
            }
            Some(start..start + (field(CAP_LENGTH_HIGH) << 32 | field(CAP_LENGTH)))
        })
    }
}
