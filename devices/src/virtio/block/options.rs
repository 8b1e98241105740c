//! A disk's settings.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;

use crate::rate_limit::Limits;

/// The longest serial number.
pub const SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;

/// What a guest's flush does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cache {
    /// The flush reaches the host's storage.
    #[default]
    Writeback,
    /// Nothing, so a crash of the host can lose any write.
    Unsafe,
}

/// How requests are served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Engine {
    /// Requests that would block go to io_uring where that is quicker and allowed, or else to threads.
    /// After `allow_mapped_disks`, a long run of small cached reads is copied from a mapping.
    #[default]
    Auto,
    /// Requests that would block all go to threads.
    Threads,
    /// Cached reads are copied from a mapping of the image, and the rest go as with `Auto`. The
    /// process gets a SIGBUS handler, which passes on what is not its own.
    Mmap,
}

/// How a disk behaves, apart from its image.
#[derive(Clone, Debug)]
pub struct BlockOptions {
    /// Names the disk and its threads.
    pub name: String,
    /// The answer to `GET_ID`, cut to [`SERIAL_LEN`] bytes.
    pub serial: Vec<u8>,
    /// The number of queues, each with a thread.
    pub queues: u16,
    /// What a flush does.
    pub cache: Cache,
    /// How requests are served.
    pub engine: Engine,
    /// Whether an idle queue may be polled for a moment.
    pub poll: bool,
    /// Limits on all requests.
    pub limits: Limits,
    /// Further limits on the requests that change the disk.
    pub write_limits: Limits,
}

impl BlockOptions {
    /// One queue and no limits, with `name` as the serial number.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            serial: name.into(),
            queues: 1,
            cache: Cache::default(),
            engine: Engine::default(),
            poll: true,
            limits: Limits::default(),
            write_limits: Limits::default(),
        }
    }
}
