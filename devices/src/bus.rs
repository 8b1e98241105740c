//! An address space, of ports or of memory, in which devices answer the guest's accesses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, RwLock};

use turnstile_sys as sys;

/// One of the guest's two address spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// Physical memory, in which a device's registers are MMIO.
    Memory,
    /// I/O ports.
    Ports,
}

/// A device that the guest reaches by reading and writing registers.
///
/// Any vCPU may call at any time, with any offset inside the device's range and any length.
pub trait BusDevice: Send + Sync {
    /// Fills `data`, which arrives zeroed.
    fn read(&self, offset: u64, data: &mut [u8]);

    /// Takes a write of `data`.
    fn write(&self, offset: u64, data: &[u8]);
}

/// A device was given addresses that are taken, or none.
#[derive(Debug, thiserror::Error)]
#[error("the bus range {0:#x?} is empty or taken")]
pub struct RangeTaken(Range<u64>);

struct Entry {
    end: u64,
    device: Arc<dyn BusDevice>,
}

/// Routes accesses to devices, which may be added while the guest runs.
#[derive(Default)]
pub struct Bus {
    by_start: RwLock<BTreeMap<u64, Entry>>,
}

impl Bus {
    /// Makes `device` answer in `range`.
    pub fn insert(&self, range: Range<u64>, device: Arc<dyn BusDevice>) -> Result<(), RangeTaken> {
        let mut by_start = sys::write(&self.by_start);
        let below = by_start.range(..range.end).next_back();
        if range.is_empty() || below.is_some_and(|(_, entry)| entry.end > range.start) {
            return Err(RangeTaken(range));
        }
        by_start.insert(range.start, Entry { end: range.end, device });
        Ok(())
    }

    /// Reads at `address`. Where nothing answers the result is all ones, as on a real bus.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.find(address) {
            Some((device, offset)) => {
                data.fill(0);
                device.read(offset, data);
            }
            None => data.fill(0xff),
        }
    }

    /// Writes at `address`. Where nothing answers the write is dropped.
    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.find(address) {
            device.write(offset, data);
        }
    }

    /// Clones the device, so that a slow one does not hold the bus.
    fn find(&self, address: u64) -> Option<(Arc<dyn BusDevice>, u64)> {
        let by_start = sys::read(&self.by_start);
        let (start, entry) = by_start.range(..=address).next_back()?;
        if address < entry.end { Some((Arc::clone(&entry.device), address - start)) } else { None }
    }
}

/// Answers a read from `registers` at `offset`. Bytes past their end are left alone.
pub(crate) fn read_from(registers: &[u8], offset: u64, data: &mut [u8]) {
    let tail = usize::try_from(offset).ok().and_then(|offset| registers.get(offset..));
    for (to, from) in data.iter_mut().zip(tail.unwrap_or_default()) {
        *to = *from;
    }
}

/// The little-endian value of a write of up to four bytes.
pub(crate) fn value_of(data: &[u8]) -> u32 {
    let mut bytes = [0; 4];
    read_from(data, 0, &mut bytes);
    u32::from_le_bytes(bytes)
}
