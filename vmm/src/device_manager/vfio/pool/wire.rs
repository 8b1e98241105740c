//! What a VM and the pool say to each other. Each message is one frame.

use serde::{Deserialize, Serialize};

/// The version is sent first and alone, so that a pool of any version can read it.
pub(super) const VERSION: u32 = 1;

pub(super) const MAX_MESSAGE_BYTES: usize = 4 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) address: String,
    /// The size of the VM's RAM, if it would take the pool's.
    pub(super) ram_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// The pool serves this VM nothing, for this reason. The variant stays first in every version.
    Refused(String),
    /// The device is not one of the pool's.
    Unknown,
    /// Another VM has the device.
    Taken,
    /// The pool cannot open the device's group, and will leave it alone while the connection lasts.
    Unready,
    /// The descriptors that come along are the container, the group, each of `devices`, and then the
    /// files of the RAM. A group that was not ready comes without devices and RAM.
    Lent { devices: Vec<String>, unused_ram_bytes: Option<u64> },
}
