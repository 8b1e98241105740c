//! The failures that stop the whole device.

use std::io;

use crate::virtio::BrokenRing;

/// Why the device stops before it is told to.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Rx(BrokenRing),
    #[error(transparent)]
    Tx(BrokenRing),
    #[error(transparent)]
    Event(BrokenRing),
    #[error("the guest offered a receive buffer that cannot hold a packet")]
    UselessBuffer,
    #[error("the host failed to serve a queue: {0}")]
    Host(#[from] io::Error),
}
