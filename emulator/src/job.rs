//! What the supervisor is to do, and where things are on the emulated host.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The executable as the initramfs's PID 1 starts it.
pub(crate) const SUPERVISOR: &str = "/stage2";
/// The same executable as the supervisor starts it.
pub(crate) const PROGRAM: &str = "/emulator/program";
/// The [`Job`], as JSON.
pub(crate) const JOB: &str = "/emulator/job";
/// The two pipes of the side channel, named for the way in which the program uses them.
pub(crate) const SIDE_IN: &str = "/emulator/side-in";
pub(crate) const SIDE_OUT: &str = "/emulator/side-out";

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Job {
    pub env: Vec<(OsString, OsString)>,
    /// Standard output and error go to one place, so they share a stream, which keeps their order.
    pub joins_output: bool,
    pub disks: usize,
}

/// A disk's serial number, and its name in QEMU.
pub(crate) fn disk_name(index: usize) -> String {
    format!("disk{index}")
}

pub(crate) fn disk_path(index: usize) -> String {
    format!("/emulator/disk{index}")
}
