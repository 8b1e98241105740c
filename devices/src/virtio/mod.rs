//! virtio 1.x. Section numbers are those of the 1.2 specification.
//!
//! A device implements [`VirtioDevice`] once, or the shorter [`SimpleDevice`]. A transport,
//! [`MmioTransport`] or [`PciTransport`], shows it to the guest, and hands it a [`Ring`] for each
//! queue when the driver is ready. The VMM suspends and resumes it through a [`VirtioHandle`].

pub mod balloon;
pub mod block;
mod chain;
mod coalesce;
mod device;
mod error;
pub mod fs;
mod handle;
pub mod mem;
mod mmio;
pub mod net;
mod pci;
pub mod pmem;
mod poll;
mod pool;
mod ring;
pub mod rng;
mod signals;
mod simple;
mod split;
mod state;
mod thread;
mod timer;
mod vhost_user;
pub mod vhost_user_block;
pub mod vsock;

pub use chain::{Buffers, Chain};
pub use device::{Features, MAX_QUEUE_SIZE, VirtioDevice};
pub use error::BrokenRing;
pub use handle::VirtioHandle;
pub use mmio::{MmioTransport, SavedMmio};
pub use pci::{PciTransport, SavedPci};
pub use poll::Poller;
pub use pool::IoPool;
pub use ring::{BackendEvents, Ring};
pub use simple::{Simple, SimpleDevice};
pub use thread::{EpollWaiter, QueueThread, Ready, Spawner, StopSignal};
