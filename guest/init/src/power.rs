//! Ends the guest, with its disks clean.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Result, bail};
use rustix::system::{RebootCommand, reboot};

use crate::cmdline::Cmdline;
use crate::hosts::Hosts;
use crate::mount_points::MountPoints;
use crate::{console, last_sync, remount};

#[derive(Clone, Copy)]
pub enum End {
    PowerOff,
    Reboot,
}

/// What PID 1 has added to the root, and removes at the end.
#[derive(Default)]
pub struct RootChanges {
    pub points: MountPoints,
    pub hosts: Option<Hosts>,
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

/// Syncs the disks and ends the guest. No other process may be left, since a file that is open for
/// writing keeps its disk writable.
pub fn shut_down(end: End, cmdline: &Cmdline, changes: RootChanges) -> Result<Infallible> {
    // These two need /proc and /sys, whose mount points may be among those removed below.
    let mut disks = remount::writable_disks();
    let command = end.command();
    let saved = changes.hosts.map_or(Ok(()), Hosts::remove);
    let outcome = last_sync::sync_all().and(saved);
    changes.points.remove_created(&mut disks);
    remount::make_read_only(&disks);
    if cmdline.is_turnstile() {
        last_sync::report(&outcome);
    }
    console::drain();
    request(command)
}

fn request(command: RebootCommand) -> Result<Infallible> {
    reboot(command)?;
    bail!("the kernel did not stop")
}
