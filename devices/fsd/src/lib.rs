//! A vhost-user virtio-fs server with DAX, confined to the directory that it shares.
//!
//! A VMM calls [`serve_if_child`] first in `main`, and [`Server::spawn`] for each directory. If the
//! guest has DAX windows or pmem, it also calls [`Server::serve_device_memory`].
//!
//! # What a guest can observe
//!
//! - With `cache=auto`, only `stat` of a directory that is reached without its name, such as `.`,
//!   may be a second behind.
//! - overlayfs breaks a lower layer's hard links when one name is written. So on overlayfs and
//!   FUSE, each name of a file that has several is an inode of its own to the guest, and is cached
//!   no longer than with `auto`.
//! - Linux keeps locks on directories to itself, so they hold only within one guest. `F_GETLK`
//!   gives process 0 for a lock that is held outside the guest.
//! - A guest cannot set `trusted.` xattrs, nor without `privileged` any `security.` xattr but
//!   capabilities.
//! - Under another VMM, a request whose buffer lies in a DAX window or in pmem fails with `EFAULT`.
//! - There is no reconnection to a new server without a saved session.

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
