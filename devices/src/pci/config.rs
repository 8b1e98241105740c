//! A type 0 configuration header (PCI Local Bus 3.0, 6.1 and 6.2).

use std::ops::Range;

use super::MappedBar;
use crate::bus::{Space, read_from};

const SIZE: usize = 256;

const VENDOR: usize = 0x00;
const DEVICE: usize = 0x02;
pub(crate) const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION: usize = 0x08;
const SUBCLASS: usize = 0x0a;
const FIRST_BAR: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const SUBSYSTEM: usize = 0x2e;
pub(crate) const CAPABILITIES: usize = 0x34;
pub(crate) const INTERRUPT_LINE: usize = 0x3c;
const HEADER_END: u8 = 0x40;

const COMMAND_IO: u16 = 1 << 0;
const COMMAND_MEMORY: u16 = 1 << 1;
const COMMAND_BUS_MASTER: u16 = 1 << 2;
const COMMAND_INTX_DISABLE: u16 = 1 << 10;
const STATUS_CAPABILITIES: u16 = 1 << 4;
const BAR_IO: u16 = 0b1;
pub(crate) const BAR_64_BIT: u64 = 0b100;
pub(crate) const BAR_PREFETCHABLE: u64 = 0b1000;

/// What a function tells the guest that it is.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// The vendor ID, which is the subsystem's too.
    pub vendor: u16,
    /// The device ID, which is the subsystem's too.
    pub device: u16,
    /// The revision ID.
    pub revision: u8,
    /// The base class in the high byte, the subclass in the low one.
    pub class: u16,
}

struct Bar {
    index: u8,
    space: Space,
    size: u64,
}

/// The registers of one function, each bit with whether the guest may change it.
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
    bars: Vec<Bar>,
    last_link: usize,
    free: u8,
}

impl ConfigSpace {
    /// A header with no BAR and no capability.
    pub fn new(identity: Identity) -> Self {
        let mut space = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            bars: Vec::new(),
            last_link: CAPABILITIES,
            free: HEADER_END,
        };
        for (offset, value) in [
            (VENDOR, identity.vendor),
            (DEVICE, identity.device),
            (REVISION, identity.revision.into()),
            (SUBCLASS, identity.class),
            (SUBSYSTEM_VENDOR, identity.vendor),
            (SUBSYSTEM, identity.device),
            // Decoding starts on, since there is no firmware to switch it on.
            (COMMAND, COMMAND_MEMORY),
        ] {
            space.set(offset, &value.to_le_bytes());
        }
        let command = COMMAND_MEMORY | COMMAND_BUS_MASTER | COMMAND_INTX_DISABLE;
        space.allow(COMMAND, &command.to_le_bytes());
        space.allow(INTERRUPT_LINE, &[0xff]);
        space
    }

    /// Adds a 64-bit memory BAR at `range`, whose size is a power of two and its alignment.
    pub fn add_bar(&mut self, index: u8, range: Range<u64>) {
        let size = range.end - range.start;
        let offset = bar_offset(index);
        self.set(offset, &(range.start | BAR_64_BIT).to_le_bytes());
        // The low bits stay fixed, which is how the guest learns the size (6.2.5.1).
        self.allow(offset, &(!(size - 1)).to_le_bytes());
        self.bars.push(Bar { index, space: Space::Memory, size });
    }

    /// Adds an I/O BAR at `ports`, whose number is a power of two, at least 4, and their alignment.
    pub fn add_port_bar(&mut self, index: u8, ports: Range<u16>) {
        let size = ports.end - ports.start;
        let offset = bar_offset(index);
        self.set(offset, &(ports.start | BAR_IO).to_le_bytes());
        // The upper half stays zero, as in a device that decodes 16 bits (6.2.5.1).
        self.allow(offset, &(!(size - 1)).to_le_bytes());
        self.bytes[COMMAND] |= COMMAND_IO.to_le_bytes()[0];
        self.writable[COMMAND] |= COMMAND_IO.to_le_bytes()[0];
        self.bars.push(Bar { index, space: Space::Ports, size: size.into() });
    }

    /// Adds a BAR as [`Self::add_bar`] does, for memory that reading does not change.
    pub fn add_prefetchable_bar(&mut self, index: u8, range: Range<u64>) {
        self.add_bar(index, range);
        self.bytes[bar_offset(index)] |= BAR_PREFETCHABLE.to_le_bytes()[0];
    }

    /// Appends a capability, and returns its offset. `body` follows the ID and the link (6.7).
    pub fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let offset = usize::from(self.free);
        self.set(STATUS, &STATUS_CAPABILITIES.to_le_bytes());
        self.set(self.last_link, &[self.free]);
        self.set(offset, &[id]);
        self.set(offset + 2, body);
        self.last_link = offset + 1;
        self.free = u8::try_from((offset + 2 + body.len()).next_multiple_of(4)).unwrap_or(u8::MAX);
        offset
    }

    /// Lets the guest change the bits of `mask` at `offset`.
    pub fn allow(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }

    /// Sets registers on the device's behalf.
    pub fn set(&mut self, offset: usize, value: &[u8]) {
        self.bytes[offset..][..value.len()].copy_from_slice(value);
    }

    /// The `N` bytes at `offset`.
    pub fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut value = [0; N];
        self.read(offset, &mut value);
        value
    }

    /// All of the registers.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Answers the guest's read.
    pub fn read(&self, offset: usize, data: &mut [u8]) {
        read_from(&self.bytes, offset as u64, data);
    }

    /// Takes the guest's write, as far as it is allowed.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let registers = self.bytes.iter_mut().zip(&self.writable).skip(offset);
        for ((byte, mask), new) in registers.zip(data) {
            *byte = (*byte & !mask) | (new & mask);
        }
    }

    /// Where a BAR answers now: nowhere while the decoding of its space is off.
    pub fn mapped_bar(&self, index: u8) -> Option<MappedBar> {
        let &Bar { space, size, .. } = self.bars.iter().find(|bar| bar.index == index)?;
        let offset = bar_offset(index);
        let (decoding, value) = match space {
            Space::Memory => (COMMAND_MEMORY, u64::from_le_bytes(self.get(offset))),
            Space::Ports => (COMMAND_IO, u16::from_le_bytes(self.get(offset)).into()),
        };
        if u16::from_le_bytes(self.get(COMMAND)) & decoding == 0 {
            return None;
        }
        let start = value & !(size - 1);
        Some(MappedBar { index, space, range: start..start.checked_add(size)? })
    }
}

pub(crate) fn bar_offset(index: u8) -> usize {
    FIRST_BAR + 4 * usize::from(index)
}
