//! A device's configuration space as the guest sees it.
//!
//! Each byte is either the device's, as vfio-pci filters it, or kept here.

use std::ops::Range;

use crate::pci::config::{CAPABILITIES, COMMAND, INTERRUPT_LINE};

pub(super) const INTERRUPT_PIN: usize = 0x3d;
const STATUS_CAPABILITIES: u32 = 1 << 20;
const STANDARD: Range<usize> = 0x40..0x100;
const SIZE: usize = 0x1000;

// PCI Code and ID Assignment 1.11, sections 2 and 3.
pub(super) const POWER: u16 = 0x01;
pub(super) const MSI: u16 = 0x05;
pub(super) const MSIX: u16 = 0x11;
const VENDOR: u16 = 0x09;
const EXPRESS: u16 = 0x10;
const ADVANCED_FEATURES: u16 = 0x13;
const SERIAL_NUMBER: u16 = 0x03;
const EXTENDED_VENDOR: u16 = 0x0b;
const DESIGNATED_VENDOR: u16 = 0x23;

/// Other capabilities would let the guest rewrite the device's flash, make functions or resize BARs,
/// or describe a bus and an IOMMU that it does not have.
const SHOWN: [u16; 6] = [POWER, MSI, MSIX, VENDOR, EXPRESS, ADVANCED_FEATURES];
const SHOWN_EXTENDED: [u16; 3] = [SERIAL_NUMBER, EXTENDED_VENDOR, DESIGNATED_VENDOR];

#[derive(Clone, Copy)]
enum Byte {
    Devices,
    Kept { value: u8, writable: u8 },
}

pub(super) struct View {
    bytes: Vec<Byte>,
    /// The ID and offset of each standard capability that is shown.
    capabilities: Vec<(u16, usize)>,
}

impl View {
    /// `read` gives the word at an offset into the device's space, which has `len` bytes.
    pub(super) fn new(len: usize, read: impl Fn(usize) -> u32) -> Self {
        let mut view = Self { bytes: vec![Byte::Devices; SIZE], capabilities: Vec::new() };
        view.hide(len.min(SIZE)..SIZE);
        // From the header type on: one function, with no self-test, BAR or ROM so far.
        view.hide(0x0e..STANDARD.start);
        for identity in [0x00, 0x08, 0x2c] {
            view.keep(identity, &read(identity).to_le_bytes(), &[]);
        }
        let has_pin = read(INTERRUPT_LINE).to_le_bytes()[1] != 0;
        view.keep(INTERRUPT_LINE, &[0, has_pin.into()], &[0xff]);

        let first = if read(COMMAND) & STATUS_CAPABILITIES == 0 { 0 } else { read(CAPABILITIES) };
        let all = walk(STANDARD, first & 0xff, |at| (read(at) & 0xff, read(at) >> 8 & 0xff));
        view.capabilities = view.filter(&all, &SHOWN, STANDARD.end);
        let mut link = CAPABILITIES;
        for (_, offset) in view.capabilities.clone() {
            view.keep(link, &offset.to_le_bytes()[..1], &[]);
            link = offset + 1;
        }
        view.hide(link..link + 1);

        let extended = STANDARD.end..len.min(SIZE);
        let all = walk(extended, 0x100, |at| (read(at) & 0xffff, read(at) >> 20));
        // The list must start at 0x100, if only with a null capability (PCI Express 4.0, 7.6.3).
        let mut link = STANDARD.end;
        let mut header = 0;
        for (_, offset) in view.filter(&all, &SHOWN_EXTENDED, SIZE) {
            let next = u32::try_from(offset << 20).unwrap_or(0);
            view.keep(link, &(header | next).to_le_bytes(), &[]);
            link = offset;
            header = read(offset) & 0xf_ffff;
        }
        view.keep(link, &header.to_le_bytes(), &[]);
        view
    }

    pub(super) fn capability(&self, id: u16) -> Option<usize> {
        self.capabilities.iter().find(|(other, _)| *other == id).map(|(_, offset)| *offset)
    }

    /// Keeps `value` here. The guest may change the bits of `writable`.
    pub(super) fn keep(&mut self, offset: usize, value: &[u8], writable: &[u8]) {
        let masks = writable.iter().copied().chain(std::iter::repeat(0));
        for (byte, (&value, writable)) in
            self.bytes[offset..].iter_mut().zip(value.iter().zip(masks))
        {
            *byte = Byte::Kept { value, writable };
        }
    }

    /// The kept bytes at `offset`.
    pub(super) fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut value = [0; N];
        self.read(offset, &mut value, |_| {});
        value
    }

    /// Calls `device` only if some of the bytes are the device's.
    pub(super) fn read(&self, offset: usize, data: &mut [u8], device: impl FnOnce(&mut [u8])) {
        let bytes = self.bytes.iter().skip(offset).take(data.len());
        if bytes.clone().any(|byte| matches!(byte, Byte::Devices)) {
            device(data);
        }
        for (out, byte) in data.iter_mut().zip(bytes) {
            if let Byte::Kept { value, .. } = byte {
                *out = *value;
            }
        }
    }

    /// Gives `device` each run of bytes that is its own, with the offset.
    pub(super) fn write(
        &mut self,
        offset: usize,
        data: &[u8],
        mut device: impl FnMut(usize, &[u8]),
    ) {
        let Some(bytes) = self.bytes.get_mut(offset..offset + data.len()) else { return };
        let mut done = 0;
        for run in bytes.chunk_by_mut(|a, b| matches!((a, b), (Byte::Devices, Byte::Devices))) {
            let new = &data[done..done + run.len()];
            match run {
                [Byte::Kept { value, writable }] => {
                    *value = *value & !*writable | new[0] & *writable
                }
                _ => device(offset + done, new),
            }
            done += new.len();
        }
    }

    fn hide(&mut self, range: Range<usize>) {
        self.bytes[range].fill(Byte::Kept { value: 0, writable: 0 });
    }

    /// Hides each of `all` that is not `shown`, up to the next or to `end`, and returns the rest.
    fn filter(&mut self, all: &[(u16, usize)], shown: &[u16], end: usize) -> Vec<(u16, usize)> {
        let (kept, hidden): (Vec<_>, Vec<_>) = all.iter().partition(|(id, _)| shown.contains(id));
        for (_, offset) in hidden {
            let next = all.iter().map(|(_, other)| *other).filter(|other| *other > offset).min();
            self.hide(offset..next.unwrap_or(end));
        }
        kept
    }
}

/// The ID and offset of each capability. `header` gives the ID and the link at an offset.
fn walk(area: Range<usize>, first: u32, header: impl Fn(usize) -> (u32, u32)) -> Vec<(u16, usize)> {
    let mut found = Vec::new();
    let mut offset = first as usize & !3;
    while area.contains(&offset) && found.iter().all(|(_, seen)| *seen != offset) {
        let (id, next) = header(offset);
        found.push((id.try_into().unwrap_or(0), offset));
        offset = next as usize & !3;
    }
    found
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// VPD, then MSI-X, then a circle. SR-IOV, then a serial number, then ARI.
    fn device() -> BTreeMap<usize, u32> {
        BTreeMap::from([
            (0x00, 0x1234_8086),
            (0x04, STATUS_CAPABILITIES),
            (0x0c, 0x0080_0000),
            (0x30, 0xfe00_0000),
            (0x34, 0x50),
            (0x40, 0x0003_5011),
            (0x50, 0x4003),
            (0x54, 0xdead),
            (0x100, 0x1401_0010),
            (0x104, 0xdead),
            (0x140, 0x1501_0003),
            (0x144, 0xcafe),
            (0x150, 0x0001_000e),
        ])
    }

    fn word(view: &View, offset: usize) -> u32 {
        let mut data = [0; 4];
        let real = device().get(&offset).copied().unwrap_or(0);
        view.read(offset, &mut data, |data| data.copy_from_slice(&real.to_le_bytes()));
        u32::from_le_bytes(data)
    }

    fn view(len: usize) -> View {
        View::new(len, |offset| device().get(&offset).copied().unwrap_or(0))
    }

    #[test]
    fn what_is_not_listed_is_unlinked_and_reads_as_zero() {
        let view = view(SIZE);
        assert_eq!([0x00, 0x0c, 0x30].map(|it| word(&view, it)), [0x1234_8086, 0, 0]);
        assert_eq!([0x34, 0x40, 0x50, 0x54].map(|it| word(&view, it)), [0x40, 0x3_0011, 0, 0]);
        let extended = [0x100, 0x104, 0x140, 0x144, 0x150].map(|it| word(&view, it));
        assert_eq!(extended, [0x1400_0000, 0, 0x1_0003, 0xcafe, 0]);
        assert_eq!(word(&self::view(0x100), 0x140), 0);
    }

    #[test]
    fn only_the_devices_own_bytes_of_a_write_reach_it() {
        let mut view = view(SIZE);
        let mut reached = Vec::new();
        for offset in [0x04, 0x0c, 0x3c, 0x54, 0x104, SIZE] {
            view.write(offset, &[0xff; 4], |offset, data| reached.push((offset, data.len())));
        }
        assert_eq!(reached, [(0x04, 4), (0x0c, 2)]);
        assert_eq!(word(&view, 0x3c), 0xff);
    }
}
