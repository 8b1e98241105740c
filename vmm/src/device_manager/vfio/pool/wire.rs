//! What a VM and the pool say to each other. Each message is one frame.

use serde::{Deserialize, Serialize};

/// The version is sent first and alone, so that a pool of any version can read it.
pub(super) const VERSION: u32 = 2;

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
    /// The group is the VM's, and its descriptors come along.
    Lent(Loan),
}

/// The descriptors that come with a loan are the container, the group's file under type 1, each of
/// `devices`, and then the files of the RAM.
#[derive(Serialize, Deserialize)]
pub(super) struct Loan {
    /// Under iommufd, the address space within the container's file.
    pub(super) ioas_id: Option<u32>,
    pub(super) devices: Vec<String>,
    /// Whether the group was ready before the VM asked. Otherwise it comes without RAM.
    pub(super) was_ready: bool,
    pub(super) unused_ram_bytes: Option<u64>,
}
