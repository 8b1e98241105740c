//! A vhost-user virtio-fs server with DAX, confined to the directory that it shares.
//!
//! A VMM calls [`serve_if_child`] first in `main`, and [`Server::spawn`] for each directory. If the
//! guest has DAX windows or pmem, it also calls [`Server::serve_device_memory`].

mod child;
mod confine;
mod error;
mod fuse;
mod mapping;
mod options;
mod remote_memory;
mod report;
mod server;
mod service;
mod share;
mod state;
mod statistics;
#[cfg(feature = "testing")]
pub mod testing;
mod transport;
mod window;

pub use child::serve_if_child;
pub use error::Error;
pub use options::{Cache, Options, parse_owner};
pub use remote_memory::DeviceMemory;
pub use report::{Report, ReportFile};
pub use server::Server;
pub use service::serve;
pub use statistics::{Operation, Transfers};
