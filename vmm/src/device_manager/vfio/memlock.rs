//! Whether this process may pin memory.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use turnstile_devices::vfio::Interface;

use crate::MIB;

/// Fails with the amount that it takes to pin `bytes` more through `interface`.
pub(super) fn check(bytes: u64, interface: Interface) -> Result<(), String> {
    if bytes == 0 {
        return Ok(());
    }
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let Some(limit) = getrlimit(Resource::Memlock).current else { return Ok(()) };
    let total = bytes.saturating_add(locked_now(interface));
    if is_exempt || total <= limit {
        return Ok(());
    }
    let needed = total.div_ceil(MIB);
    let limit = limit / MIB;
    let kib = total.div_ceil(1024);
    let scope = match interface {
        Interface::Iommufd => "; iommufd counts this user's other VMs against it too",
        Interface::Type1 => "",
    };
    Err(format!(
        "pinning the guest's memory takes {needed} MiB of RLIMIT_MEMLOCK, which is {limit} MiB; \
         raise it with `ulimit -l {kib}`, or with `LimitMEMLOCK=` under systemd{scope}"
    ))
}

/// What this process's other VMs have pinned counts too.
fn locked_now(interface: Interface) -> u64 {
    let key = match interface {
        Interface::Iommufd => "VmPin:",
        Interface::Type1 => "VmLck:",
    };
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
    kib.and_then(|kib| kib.trim().parse::<u64>().ok()).unwrap_or(0) << 10
}
