//! A service that opens and resets devices, and zeroes and maps memory, before VMs ask for them.
//!
//! A VM connects and asks for one device. It is lent the device's whole IOMMU group, with the
//! descriptors, for as long as the connection stays open. The kernel lets one process at a time have
//! a group, so the pool cannot open it again, let alone lend it, until the last borrower's
//! descriptors and mappings are all gone.
//!
//! Under iommufd only an open device holds its group, so the pool lends no device unopened. A cdev
//! that is not bound would also let its borrower take the device at any later time.

mod client;
mod prepared;
mod server;
mod wire;

pub(super) use client::{LentDevice, PoolAnswer, borrow};
pub use prepared::zeroed_ram;
pub use server::{Event, Options, Pool};
