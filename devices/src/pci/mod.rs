//! A PCI bus: configuration space, base address registers and MSI-X.

pub(crate) mod config;
pub(crate) mod msix;
mod root;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

pub use config::{ConfigSpace, Identity};
pub use msix::Msix;
pub use root::{BusFull, PciRoot};

use crate::bus::Space;
use crate::notifier::Notifier;

/// A base address register that is being decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MappedBar {
    /// The number of the BAR, from 0 to 5.
    pub index: u8,
    /// The space that `range` is in.
    pub space: Space,
    /// The guest addresses or ports at which the BAR answers.
    pub range: Range<u64>,
}

/// One function on the bus. The root serialises calls, and zeroes `data` before a read.
pub trait PciDevice: Any + Send {
    /// Reads configuration space. The access lies within one 32-bit register.
    fn read_config(&mut self, offset: usize, data: &mut [u8]);

    /// Writes configuration space. The access lies within one 32-bit register.
    fn write_config(&mut self, offset: usize, data: &[u8]);

    /// Where the device answers now. The root asks again after each configuration write.
    fn mapped_bars(&self) -> Vec<MappedBar>;

    /// Reads at `offset` into a BAR.
    fn read_bar(&mut self, bar: u8, offset: u64, data: &mut [u8]);

    /// Notes a write at `offset` into a BAR, and returns what takes it if that is a doorbell. The root
    /// kicks that once the device is unlocked, so that vCPUs can serve its queues side by side.
    fn doorbell_at(&mut self, _bar: u8, _offset: u64) -> Option<Arc<Notifier>> {
        None
    }

    /// Writes at `offset` into a BAR.
    fn write_bar(&mut self, bar: u8, offset: u64, data: &[u8]);
}
