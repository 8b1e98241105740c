//! The configuration of the memory balloon.

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::balloon::{self, Granule};
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{BuiltDevice, DeviceConfig, OpenContext, OpenDevice};
use crate::error::Error;
use crate::memory::HugePages;
use crate::meter::BalloonProbe;

/// A virtio-balloon device, which has no settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Balloon {}

impl Balloon {
    /// The ID of a VM's one balloon.
    pub(crate) const ID: &str = "balloon";
}

impl DeviceConfig for Balloon {
    fn id(&self, _index: usize) -> String {
        Self::ID.into()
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
            let granule =
                if vm.huge_pages == HugePages::Off { Granule::Page } else { Granule::HugePage };
            let device = balloon::Balloon::new(vm.id, granule, vm.threads.clone());
            let status = device.status();
            let probe = Box::new(|counters| Box::new(BalloonProbe { counters, status }) as _);
            Ok(BuiltDevice { probe, ..BuiltDevice::new(device) })
        });
        Ok(OpenDevice { discards_ram: true, ..device })
    }
}
