//! Brings up the devices that the host adds, and removes them.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use turnstile_init::protocol::{self, DEVICE_REQUEST_LIMIT, DeviceReply, DeviceRequest};

use super::vsock::{self, error_text};
use crate::console::best_effort;
use crate::{modules, passthrough, sysfs};

/// Serves one request on a thread of its own, so that a slow driver holds up no command.
pub fn start(port: u32) -> Result<()> {
    let host = vsock::connect(port).context("cannot fetch a device request")?;
    let serve = move || {
        let request = protocol::receive(&host, DEVICE_REQUEST_LIMIT)?;
        let answer: DeviceReply = perform(request).map_err(|error| error_text(&error));
        Ok(protocol::send(&host, &answer)?)
    };
    thread::Builder::new().spawn(move || best_effort(serve()))?;
    Ok(())
}

fn perform(request: DeviceRequest) -> Result<Vec<String>> {
    match request {
        DeviceRequest::Add { device, modules: images } => {
            for image in &images {
                modules::load_image(image);
            }
            passthrough::add(&device)?;
        }
        DeviceRequest::ListDisks { slot } => {
            return Ok(sysfs::disks(&sysfs::function(slot).context("it is not on the bus")?));
        }
        DeviceRequest::Remove { slot } => {
            if let Some(function) = sysfs::function(slot) {
                remove(&function)?;
            }
        }
    }
    Ok(Vec::new())
}

fn remove(function: &Path) -> Result<()> {
    for name in sysfs::disks(function) {
        let node = Path::new("/dev").join(name);
        let opened = File::options().read(true).custom_flags(libc::O_EXCL).open(&node);
        let is_busy = opened.is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy);
        ensure!(!is_busy, "{} is in use in the guest", node.display());
    }
    fs::write(function.join("remove"), "1").context("the guest cannot remove the device")
}
