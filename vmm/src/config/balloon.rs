//! The configuration of the memory balloon.

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::balloon;
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{BuiltDevice, DeviceConfig, OpenContext, OpenDevice};
use crate::error::Error;

/// A virtio-balloon device, which has no settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Balloon {}

impl DeviceConfig for Balloon {
    fn id(&self, _index: usize) -> String {
        "balloon".into()
    }

    fn setting(&self) -> &'static str {
        "--balloon"
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["virtio_balloon"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        &balloon::POLICY
    }

    fn open(&self, _context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let device = OpenDevice::new(|vm| {
            Ok(BuiltDevice::new(balloon::Balloon::new(vm.id, vm.ram, vm.threads.clone())))
        });
        Ok(OpenDevice { discards_ram: true, ..device })
    }
}
