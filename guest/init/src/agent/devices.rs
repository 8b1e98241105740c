//! Takes the devices that the host adds, and lets go of them.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use turnstile_init::protocol::{self, Answer, CHORE_LIMIT, Chore};

use super::{error_text, vsock};
use crate::{best_effort, modules, passthrough, sysfs};

/// A driver may take its time, which the host's other commands should not wait for.
pub fn start(port: u32) -> Result<()> {
    let host = vsock::connect(port).context("cannot fetch a chore")?;
    let serve = move || {
        let chore = protocol::receive(&host, CHORE_LIMIT)?;
        let answer: Answer = perform(chore).map_err(|error| error_text(&error));
        Ok(protocol::send(&host, &answer)?)
    };
    Ok(thread::Builder::new().spawn(move || best_effort(serve())).map(drop)?)
}

fn perform(chore: Chore) -> Result<Vec<String>> {
    match chore {
        Chore::Add { device, modules: images } => {
            images.iter().for_each(|image| modules::load_image(image));
            passthrough::add(&device)?;
        }
        Chore::ListDisks { slot } => {
            return Ok(sysfs::disks(&sysfs::function(slot).context("it is not on the bus")?));
        }
        Chore::Remove { slot } => sysfs::function(slot).iter().try_for_each(|dir| remove(dir))?,
    }
    Ok(Vec::new())
}

fn remove(function: &Path) -> Result<()> {
    for name in sysfs::disks(function) {
        let node = Path::new("/dev").join(name);
        let claim = File::options().read(true).custom_flags(libc::O_EXCL).open(&node);
        let is_busy = claim.is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy);
        ensure!(!is_busy, "{} is in use in the guest", node.display());
    }
    fs::write(function.join("remove"), "1").context("the guest cannot let go of the device")
}
