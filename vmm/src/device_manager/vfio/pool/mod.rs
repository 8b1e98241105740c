//! A service that opens and resets devices, and zeroes and maps memory, before VMs ask for them.
//!
//! A VM connects and asks for one device. It is lent the device's whole IOMMU group, with the
//! descriptors, for as long as the connection stays open. The kernel lets one process at a time have
//! a group, so the pool cannot open it again, let alone lend it, until the last borrower's
//! descriptors and mappings are all gone.

mod client;
mod prepared;
mod server;
mod wire;

pub(super) use client::{PoolAnswer, borrow};
pub use prepared::zeroed_ram;
pub use server::{Event, Options, Pool};
