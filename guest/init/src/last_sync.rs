//! Writes out all that the guest has cached, and tells the host whether that worked.
//!
//! `sync` reports no error. `syncfs` and `fsync` report each failed write-back that no program has
//! been told of, also one from long ago.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use turnstile_init::ports::LAST_SYNC;

use crate::monitor;
use crate::mounts;
use crate::sys::Port;

/// Syncs everything, and returns the first failure. It needs `/proc`, `/sys` and `/dev`.
pub fn sync_all() -> Result<()> {
    // This also reaches the file systems that a later mount has covered.
    rustix::fs::sync();
    for target in mounts::persistent() {
        if let Ok(file_system) = open(target.as_ref()) {
            rustix::fs::syncfs(file_system)
                .with_context(|| format!("cannot sync {}", target.display()))?;
        }
    }
    // A program may have written to a disk itself.
    for disk in fs::read_dir("/sys/class/block").into_iter().flatten().flatten() {
        let node = Path::new("/dev").join(disk.file_name());
        if has_writes(&disk.path())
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

pub fn report(outcome: &Result<()>) {
    if !monitor::is_turnstile() {
        return;
    }
    let text = match outcome {
        Ok(()) => String::new(),
        Err(error) => format!("{error:#}"),
    };
    // Without a report, the host still goes by the writes that it has seen fail.
    if let Ok(port) = Port::open(LAST_SYNC) {
        for byte in text.bytes().chain([0]) {
            port.write(byte);
        }
    }
}
