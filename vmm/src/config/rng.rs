//! The configuration of the entropy device.

use serde::{Deserialize, Serialize};

use super::device::DeviceConfig;

/// A virtio-rng device, which has no settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rng {}

impl DeviceConfig for Rng {
    fn id(&self, _index: usize) -> String {
        "rng".into()
    }

    fn setting(&self) -> &'static str {
        "--rng"
    }
}
