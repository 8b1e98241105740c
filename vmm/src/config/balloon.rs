//! The configuration of the memory balloon.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::balloon::{self, BalloonOptions, Granule};
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{BuiltDevice, DeviceConfig, OpenContext, OpenDevice};
use crate::error::Error;
use crate::memory::HugePages;
use crate::meter::BalloonProbe;

/// A virtio-balloon device. The default is what `--balloon` gives.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Balloon {
    /// The pages of 4 KiB that the guest is asked for as it boots.
    pub target_pages: u32,
    /// Whether a guest that runs out of memory may take pages back.
    pub deflate_on_oom: bool,
    /// How often the guest is asked for its statistics. `None` leaves their queue out.
    pub statistics_interval: Option<Duration>,
    /// Whether the host can ask the guest for its free pages.
    pub free_page_hinting: bool,
    /// Whether the guest reports its free pages unasked.
    pub free_page_reporting: bool,
}

impl Default for Balloon {
    fn default() -> Self {
        let options = BalloonOptions::default();
        Self {
            target_pages: options.target_pages,
            deflate_on_oom: options.deflate_on_oom,
            statistics_interval: options.statistics_interval,
            free_page_hinting: options.free_page_hinting,
            free_page_reporting: options.free_page_reporting,
        }
    }
}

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

    fn check(&self, setting: &'static str, _taken: &mut BTreeSet<String>) -> Result<(), Error> {
        if self.statistics_interval == Some(Duration::ZERO) {
            return Err(Error::setting(setting, "the interval of the statistics cannot be zero"));
        }
        Ok(())
    }

    fn open(&self, _context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let options = BalloonOptions {
            target_pages: self.target_pages,
            deflate_on_oom: self.deflate_on_oom,
            statistics_interval: self.statistics_interval,
            free_page_hinting: self.free_page_hinting,
            free_page_reporting: self.free_page_reporting,
        };
        let device = OpenDevice::new(move |vm| {
            if options.target_pages as usize > vm.ram.page_count() {
                return Err(io::Error::other("the balloon is larger than the guest's memory"));
            }
            let granule =
                if vm.huge_pages == HugePages::Off { Granule::Page } else { Granule::HugePage };
            let device =
                balloon::Balloon::with_options(vm.id, granule, options, vm.threads.clone());
            let status = device.status();
            let probe = Box::new(|counters| Box::new(BalloonProbe { counters, status }) as _);
            Ok(BuiltDevice { probe, ..BuiltDevice::new(device) })
        });
        Ok(OpenDevice { discards_ram: true, ..device })
    }
}
