//! What a sandbox is to do.

use turnstile_harness::vmm::DiskMode;

use crate::network::Link;

/// Where a sandbox has the data.
pub(super) const DATA: &str = "/mnt";

#[derive(Clone)]
pub struct Task<'a> {
    /// BusyBox's shell runs this, with `$INPUTS` and, given `data`, `$DATA`.
    pub script: String,
    /// Only a VM has a number of processors and a size.
    pub cpus: usize,
    pub memory_mib: u64,
    /// Whether the sandbox has the work directory's data, and how a VM's disk with it is served.
    pub data: Option<DiskMode>,
    pub link: Option<&'a Link>,
    /// Tells apart the sandboxes that run at once.
    pub number: u16,
    /// Further flags for Turnstile.
    pub flags: &'a [&'a str],
}

impl Task<'_> {
    pub fn new(script: impl Into<String>) -> Self {
        let script = script.into();
        Self { script, cpus: 1, memory_mib: 512, data: None, link: None, number: 0, flags: &[] }
    }
}
