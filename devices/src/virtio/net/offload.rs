//! Checksum and segmentation offload, between virtio's features (5.1.3) and the tap's flags.

use libc::{
    TUN_F_CSUM, TUN_F_TSO_ECN, TUN_F_TSO4, TUN_F_TSO6, TUN_F_UFO, TUN_F_USO4, TUN_F_USO6, c_uint,
};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_net::*;

use crate::virtio::Features;

const TSO: c_uint = TUN_F_TSO4 | TUN_F_TSO6;
const USO: c_uint = TUN_F_USO4 | TUN_F_USO6;

/// A flag of the tap's, the feature by which a driver takes such frames, and that by which it
/// sends them.
const KINDS: [(c_uint, u32, u32); 7] = [
    (TUN_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_CSUM),
    (TUN_F_TSO4, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_HOST_TSO4),
    (TUN_F_TSO6, VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_HOST_TSO6),
    (TUN_F_TSO_ECN, VIRTIO_NET_F_GUEST_ECN, VIRTIO_NET_F_HOST_ECN),
    (TUN_F_UFO, VIRTIO_NET_F_GUEST_UFO, VIRTIO_NET_F_HOST_UFO),
    (TUN_F_USO4, VIRTIO_NET_F_GUEST_USO4, VIRTIO_NET_F_HOST_USO),
    (TUN_F_USO6, VIRTIO_NET_F_GUEST_USO6, VIRTIO_NET_F_HOST_USO),
];

/// The work that a tap may leave undone in a frame, as `TUNSETOFFLOAD` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offloads(pub(super) c_uint);

impl Offloads {
    pub(super) const NONE: Self = Self(0);

    /// What hosts take, from the newest to the oldest.
    pub(super) const GENERATIONS: [Self; 3] = {
        let tcp = TUN_F_CSUM | TSO | TUN_F_TSO_ECN;
        [Self(tcp | TUN_F_UFO | USO), Self(tcp | TUN_F_UFO), Self(tcp)]
    };

    /// The features to offer, for both directions.
    pub(super) fn features(self) -> Features {
        let mut features = Features::default();
        for (flag, takes, sends) in KINDS {
            if self.0 & flag != 0 {
                features = features.with(takes).with(sends);
            }
        }
        features
    }

    /// What a driver takes, less the combinations that a tap refuses.
    pub(super) fn accepted_in(features: Features) -> Self {
        let kinds = KINDS.iter().filter(|(_, takes, _)| features.has(*takes));
        let mut flags: c_uint = kinds.map(|(flag, ..)| flag).sum();
        if flags & TSO == 0 {
            flags &= !TUN_F_TSO_ECN;
        }
        if flags & USO != USO {
            flags &= !USO;
        }
        if flags & TUN_F_CSUM == 0 { Self::NONE } else { Self(flags) }
    }
}
