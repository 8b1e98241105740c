//! The ways in which a driver can break a virtqueue.

use std::io;

/// The driver broke the rules so that no request can be answered. The device then needs a reset.
#[derive(Debug, thiserror::Error)]
pub enum BrokenRing {
    /// The ring's size, alignment or indices are impossible.
    #[error("the guest broke a virtqueue: {0}")]
    Queue(#[from] virtio_queue::Error),
    /// Part of the ring is not RAM.
    #[error("the guest put a virtqueue outside its memory")]
    OutsideMemory,
    /// A chain loops, is too long, or leads to a descriptor that does not exist.
    #[error("the guest made a descriptor chain that does not end")]
    EndlessChain,
    /// See 2.7.4.2.
    #[error("the guest put a readable descriptor after a writable one")]
    ReadableAfterWritable,
    /// The driver offered a descriptor again before it came back.
    #[error("the guest has more requests in flight than its queue has descriptors")]
    Overcommitted,
    /// There is nowhere to put the answer.
    #[error("the guest made a request with no room for its status")]
    NoStatusByte,
}

impl From<BrokenRing> for io::Error {
    fn from(broken: BrokenRing) -> Self {
        Self::other(broken)
    }
}
