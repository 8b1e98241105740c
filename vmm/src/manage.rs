//! What Firecracker's API asks of a running VM, beyond what embedders get. The caller may be in
//! the sandbox, as `Role::Manager`, and so brings the files that it names.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use turnstile_devices::rate_limit::{Limits, Rate};
use turnstile_devices::virtio::balloon;
use turnstile_devices::virtio::block::Block;
use turnstile_devices::virtio::mem::{self, Mem};
use turnstile_devices::virtio::vhost_user_block::{self, VhostUserBlock};
use turnstile_sys as sys;

use crate::arch::Accesses;
use crate::config::device::DeviceConfig;
use crate::config::{Balloon, Disk, Net, PluggableMemory, Pmem};
use crate::error::{Context, Error};
use crate::snapshot::SaveParts;
use crate::vm::Vm;

/// A device that can join a running guest which has no agent.
#[doc(hidden)]
#[derive(Debug)]
pub enum Pluggable {
    Disk(Disk),
    Net(Net),
    Pmem(Pmem),
}

#[doc(hidden)]
impl Vm {
    /// Changes the limits of a running device. `id` is such as `disk0`, `net0-rx`, `pmem0`, `rng`
    /// or `serial`.
    pub fn set_limits(
        &self,
        id: &str,
        bytes: Option<Rate>,
        operations: Option<Rate>,
    ) -> Result<(), Error> {
        self.devices.set_limits(id, Limits { bytes, operations })
    }

    /// Gives a disk that is [in place](Disk::in_place) another image, which comes from `open` unless
    /// it is the same file. The guest should not have the disk mounted, unless that file has only grown.
    pub fn change_image(
        &self,
        id: &str,
        path: &Path,
        open: impl FnOnce() -> io::Result<File>,
    ) -> Result<(), Error> {
        let disk = self.devices.virtio_handle(id)?;
        Block::replace_image(&disk, path, open).map_err(|error| Error::file("--disk", path, error))
    }

    /// Has the guest learn the present size of a [vhost-user disk](Disk::vhost_user).
    pub fn reread_disk(&self, id: &str) -> Result<(), Error> {
        let refreshed = self.devices.virtio_handle(id)?.update(VhostUserBlock::refresh_config);
        Ok(refreshed.flatten().context("ask the vhost-user server")?)
    }

    /// Fails unless the device is a vhost-user disk.
    pub fn vhost_user_status(&self, id: &str) -> Result<vhost_user_block::Status, Error> {
        let read = |device: &mut VhostUserBlock| *sys::lock(&device.status());
        Ok(self.devices.virtio_handle(id)?.update(read).context("read the state of the disk")?)
    }

    /// Puts a device on the PCI bus, where the guest finds it when it next scans that. `file` is its
    /// image, its tap, or the connection to its server. Returns the device's ID.
    pub fn plug(&self, device: &Pluggable, file: File) -> Result<String, Error> {
        let config: &dyn DeviceConfig = match device {
            Pluggable::Disk(disk) => disk,
            Pluggable::Net(net) => net,
            Pluggable::Pmem(pmem) => pmem,
        };
        self.devices.plug(config, file)
    }

    /// Takes a device off the PCI bus, once its I/O is complete. The guest is not asked.
    pub fn unplug(&self, id: &str) -> Result<(), Error> {
        self.devices.unplug(id)
    }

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
    pub fn balloon_status(&self) -> Result<balloon::Status, Error> {
        self.with_balloon(|device| Ok(*sys::lock(&device.status())))
    }

    fn with_balloon<T>(
        &self,
        act: impl FnOnce(&mut balloon::Balloon) -> Result<T, balloon::Refusal>,
    ) -> Result<T, Error> {
        self.ending.check()?;
        let Ok(handle) = self.devices.virtio_handle(Balloon::ID) else {
            return Err(Error::setting("--balloon", "the VM has no balloon"));
        };
        let outcome = handle.update(act).context("reach the balloon")?;
        outcome.map_err(|refusal| Error::setting("--balloon", refusal))
    }

    /// Asks the guest to plug or unplug blocks of its [`PluggableMemory`] until it has `bytes`.
    pub fn request_memory(&self, bytes: u64) -> Result<(), Error> {
        let handle = self.devices.virtio_handle(PluggableMemory::ID)?;
        let request = |device: &mut Mem| device.set_requested_bytes(bytes);
        Ok(handle.update(request).flatten().context("request memory")?)
    }

    pub fn memory_status(&self) -> Result<mem::Status, Error> {
        let handle = self.devices.virtio_handle(PluggableMemory::ID)?;
        let read = |device: &mut Mem| *sys::lock(&device.status());
        Ok(handle.update(read).context("read the state of the memory")?)
    }

    /// Saves the VM, or with `wants_diff` only the memory that has changed since its last snapshot or
    /// its restore.
    pub fn save_parts(&self, parts: &mut dyn SaveParts, wants_diff: bool) -> Result<(), Error> {
        self.snapshotter.save_parts(&self.pause, parts, wants_diff)
    }

    /// Unlocks the images of a paused VM, so that one that is restored from it can take over, or
    /// locks them again before a resume. Fails with the ID of a device whose image is another's now.
    pub fn set_images_locked(&self, is_locked: bool) -> Result<(), (String, io::Error)> {
        self.devices.set_images_locked(is_locked)
    }

    /// Presses Ctrl+Alt+Del, or the power button if no driver has taken a keyboard.
    pub fn press_ctrl_alt_del(&self) {
        match &self.keyboard {
            Some(keyboard) if keyboard.press_ctrl_alt_del() => {
                log::debug!("Ctrl+Alt+Del is pressed")
            }
            _ => self.press_power_button(),
        }
    }

    /// The exits that the vCPUs' threads have served.
    pub fn accesses(&self) -> Accesses {
        self.meter.accesses()
    }

    /// A descriptor that turns readable once the guest says that it has booted, in Firecracker's way.
    pub fn boot_timer(&self) -> BorrowedFd<'_> {
        self.boot_timer.fd()
    }
}
