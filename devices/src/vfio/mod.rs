//! PCI devices of the host's, passed through with VFIO (Documentation/driver-api/vfio.rst).
//!
//! A [`HostDevice`] is what sysfs says of one. Its [`Group`] gives access to it, within a
//! [`Container`] that holds what it may reach by DMA. An open [`Device`] becomes a [`Function`] on
//! the guest's bus. Groups and containers hide which [`Interface`] of the kernel's is behind them.

mod address;
mod container;
mod counters;
mod device;
mod error;
mod function;
mod group;
mod interface;
mod ioctl;
mod iommufd;
mod iova;
mod sysfs;
mod type1;

use std::io;
use std::ops::Range;

pub use address::Address;
pub use container::Container;
pub use counters::Counters;
pub use device::Device;
pub use error::Error;
pub use function::{DeferredFunction, Function, FunctionConfig};
pub use group::{ClosedDevice, Group};
pub use interface::Interface;
pub use iova::IovaRanges;
pub use sysfs::{Bar, HostDevice, bound_devices, remaps_interrupts};

use turnstile_sys::Event;

use crate::hypervisor::Gsi;

/// What a real device needs of the hypervisor, beyond what every device does.
pub trait DirectAccess: Send + Sync {
    /// Lets the guest reach the memory at `host` as `range`, without an exit.
    ///
    /// # Safety
    ///
    /// `host` must stay mapped until [`Self::unmap`].
    unsafe fn map(&self, range: Range<u64>, host: *mut u8) -> io::Result<()>;

    /// Undoes the [`Self::map`] that began at `start`.
    fn unmap(&self, start: u64) -> io::Result<()>;

    /// Makes `raised` hold `gsi` high until the guest has dealt with it, which raises `served`.
    fn attach_level_interrupt(&self, gsi: Gsi, raised: &Event, served: &Event) -> io::Result<()>;
}
