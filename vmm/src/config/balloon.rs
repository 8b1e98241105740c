//! The configuration of the memory balloon.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::balloon::{self, BalloonOptions, Granule, Status};
use turnstile_sys as sys;
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{BuiltDevice, DeviceConfig, OpenContext, OpenDevice};
use crate::Vm;
use crate::error::{Context, Error};
use crate::memory::HugePages;
use crate::meter::BalloonProbe;

const SETTING: &str = "--balloon";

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
        SETTING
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

#[doc(hidden)]
impl Vm {
    /// Asks the guest for its statistics now, and then at this interval. The statistics cannot be
    /// switched on or off, so zero is accepted only by a balloon that has none.
    pub fn set_balloon_statistics_interval(&self, interval: Duration) -> Result<(), Error> {
        self.with_balloon(|device| device.set_statistics_interval(interval))
    }

    /// Asks the guest for its free pages, which it holds until the run is stopped. With
    /// `acknowledge_on_stop` the run stops as soon as the guest has no more to give.
    pub fn start_free_page_hinting(&self, acknowledge_on_stop: bool) -> Result<(), Error> {
        self.with_balloon(|device| device.start_hinting(acknowledge_on_stop))
    }

    /// Lets the guest use the pages that it has hinted.
    pub fn stop_free_page_hinting(&self) -> Result<(), Error> {
        self.with_balloon(balloon::Balloon::stop_hinting)
    }

    /// The balloon's size, settings and counts, and what the guest last said.
    pub fn balloon_status(&self) -> Result<Status, Error> {
        self.with_balloon(|device| Ok(*sys::lock(&device.status())))
    }

    fn with_balloon<T>(
        &self,
        act: impl FnOnce(&mut balloon::Balloon) -> Result<T, balloon::Refusal>,
    ) -> Result<T, Error> {
        self.ending.check()?;
        let Ok(handle) = self.devices.virtio_handle(Balloon::ID) else {
            return Err(Error::setting(SETTING, "the VM has no balloon"));
        };
        let outcome = handle.update(act).context("reach the balloon")?;
        outcome.map_err(|refusal| Error::setting(SETTING, refusal))
    }
}
