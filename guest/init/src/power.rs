//! Ends the guest, with its disks clean.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Result, bail};
use rustix::system::{RebootCommand, reboot};

use crate::mount_points::MountPoints;
use crate::{last_sync, mounts, sys};

#[derive(Clone, Copy)]
pub enum End {
    PowerOff,
    Reboot,
}

impl End {
    /// Asks the kernel for this end. In a PID namespace, that ends only the namespace.
    pub fn request(self) -> Result<Infallible> {
        request(self.command())
    }

    fn command(self) -> RebootCommand {
        // Without ACPI the kernel would only halt, and the run would never end.
        let lacks_acpi =
            Path::new("/sys/kernel").exists() && !Path::new("/sys/firmware/acpi").exists();
        match self {
            Self::PowerOff if !lacks_acpi => RebootCommand::PowerOff,
            Self::PowerOff | Self::Reboot => RebootCommand::Restart,
        }
    }
}

/// No other process may be left: a file that is open for writing keeps its disk writable.
pub fn shut_down(end: End, mut points: MountPoints) -> Result<Infallible> {
    // Both need /proc or /sys, whose places may be among those given back.
    let (disks, command) = (mounts::disks(), end.command());
    let saved = points.withdraw_hosts();
    let outcome = last_sync::sync_all().and(saved);
    points.remove_created();
    mounts::seal(disks);
    last_sync::report(&outcome);
    sys::drain_console();
    request(command)
}

fn request(command: RebootCommand) -> Result<Infallible> {
    reboot(command)?;
    bail!("the kernel did not stop")
}
