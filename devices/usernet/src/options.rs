//! What a network is started with.

use serde::{Deserialize, Serialize};

use crate::allow::Allow;
use crate::publish::Publish;

/// What the guest may reach, and what may reach the guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// All that the guest may reach. With no rule, it reaches every public address.
    pub allow: Vec<Allow>,
    /// The host's ports that lead to the guest.
    pub publish: Vec<Publish>,
}

/// What each datagram on the link holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Framing {
    /// The 12 bytes of virtio-net's header, and an Ethernet frame. The guest may leave checksums
    /// unfinished, but must not be offered segmentation offload.
    Virtio,
    /// An Ethernet frame alone, as for QEMU's `-netdev socket,fd=`.
    Ethernet,
}
