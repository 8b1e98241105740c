//! Turnstile's device models.
//!
//! Nothing here knows KVM: what a device needs of it is the [`hypervisor::Hypervisor`] trait.
//! Everything that a guest writes is hostile input, so no path from it may panic or allocate
//! without bound.
//!
//! This crate is internal to Turnstile and makes no promise of stability. Use `turnstile-vmm`.

pub mod bus;
pub mod counters;
pub mod fault;
pub mod hypervisor;
pub mod i8042;
pub mod notifier;
mod page_cache;
pub mod page_set;
pub mod pci;
pub mod power;
mod ram;
pub mod rate_limit;
pub mod serial;
#[cfg(feature = "testing")]
pub mod testing;
pub mod userfault;
pub mod vfio;
pub mod virtio;
pub mod window;
pub mod working_set;

pub use ram::{GuestRam, RemoteMemory, SnapshotPages, Span};
