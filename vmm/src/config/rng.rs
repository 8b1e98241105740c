//! The configuration of the entropy device.

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::rng;
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{BuiltDevice, DeviceConfig, OpenContext, OpenDevice};
use crate::error::Error;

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

    fn guest_modules(&self) -> &'static [&'static str] {
        &["virtio_rng"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        &rng::POLICY
    }

    fn open(&self, _context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        Ok(OpenDevice::new(|vm| Ok(BuiltDevice::new(rng::Rng::new(vm.id, vm.threads.clone())))))
    }
}
