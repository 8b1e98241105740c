//! Writes out all that the guest has cached, and tells the host whether that worked.
//!
//! `sync` reports no error. `syncfs` and `fsync` report each failed write-back that no program has
//! been told of, also one from long ago.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use turnstile_init::mount_table;
use turnstile_init::ports::LAST_SYNC;

use crate::sys::{self, PortAccess};
use crate::sysfs;

/// Syncs everything, and returns the first failure. `/proc`, `/sys` and `/dev` must be mounted.
pub fn sync_all() -> Result<()> {
    // This also reaches the file systems that a later mount has covered.
    rustix::fs::sync();
    for mount in mount_table::read().unwrap_or_default() {
        if (mount.is_disk || mount.kind == "virtiofs")
            && let Ok(file_system) = open(&mount.target)
        {
            rustix::fs::syncfs(file_system)
                .with_context(|| format!("cannot sync {}", mount.target.display()))?;
        }
    }
    // A program may have written to a disk itself.
    for disk in sysfs::entries("/sys/class/block") {
        let node = sysfs::node(&disk);
        if has_writes(&disk)
            && let Ok(device) = open(&node)
        {
            device.sync_all().with_context(|| format!("cannot sync {}", node.display()))?;
        }
    }
    Ok(())
}

/// A mount point may be a FIFO, whose open would wait.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Whether a block device has had a write request, by the fifth field of its `stat`.
fn has_writes(sysfs: &Path) -> bool {
    let stat = fs::read_to_string(sysfs.join("stat")).unwrap_or_default();
    stat.split_whitespace().nth(4) != Some("0")
}

/// Tells Turnstile what [`sync_all`] returned.
pub fn report(outcome: &Result<()>) {
    let text = match outcome {
        Ok(()) => String::new(),
        Err(error) => format!("{error:#}"),
    };
    // Without a report, the host still goes by the writes that it has seen fail.
    if let Ok(_access) = PortAccess::open(LAST_SYNC..LAST_SYNC + 1) {
        for byte in text.bytes().chain([0]) {
            sys::write_port(LAST_SYNC, byte);
        }
    }
}
