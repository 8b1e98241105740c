//! Passes the host's PCI functions through to a guest, which drives them itself.
//!
//! `resources` takes them while the VM is prepared, from the `pool` if it has them. `attach` then
//! opens them and maps the guest's memory for them, beside the guest's boot. `hotplug` does both for
//! a guest that is running.

mod attach;
mod dma;
mod function;
mod hotplug;
mod memlock;
#[doc(hidden)]
pub mod pool;
mod resources;

pub(super) use attach::BootGroups;
pub(super) use function::device_id;
pub(super) use hotplug::FunctionLease;
pub(crate) use hotplug::VfioHotplug;
pub(crate) use resources::VfioResources;
