//! What is checked before a run: what would spoil its figures, or end it hours later.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use turnstile_harness::host::{self, CpuTimes};
use turnstile_sys::sandbox::{Policy, Sandbox};

use crate::host::Host;

/// The share of one processor that other work may take without a warning.
const MAX_LOAD_PERCENT: u128 = 20;
const LOAD_WINDOW: Duration = Duration::from_millis(250);

pub fn build(is_debug_allowed: bool) -> Result<()> {
    ensure!(
        !cfg!(debug_assertions) || is_debug_allowed,
        "this is a debug build, which is slower than what users run; build with --release, or give \
         --allow-debug-build"
    );
    Ok(())
}

/// A VM fails by itself without seccomp, but runs on without Landlock.
pub fn sandbox() -> Result<()> {
    ensure!(
        Sandbox::new(Some(Policy::default()), &[])?.restricts_paths(),
        "this kernel has no Landlock, so Turnstile's sandbox would be incomplete; add landlock to \
         its lsm= parameter, or give --no-sandbox"
    );
    Ok(())
}

pub fn room(dir: &Path, needed_mib: u64) -> Result<()> {
    let space = rustix::fs::statvfs(dir)?;
    let free_mib = (space.f_bavail * space.f_frsize) >> 20;
    ensure!(
        free_mib >= needed_mib,
        "the studies need {needed_mib} MiB in {}, which has {free_mib}; name another --work-dir",
        dir.display()
    );
    Ok(())
}

/// What a reader of real times should know about the host.
pub fn warnings(host: &Host) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    if host.emulated {
        return Ok(warnings);
    }
    let load = load_percent()?;
    if load > MAX_LOAD_PERCENT {
        warnings.push(format!("Other work took {load}% of a processor when the run began."));
    }
    if host::has_cpu_flag("hypervisor") {
        warnings.push("The host is itself a VM, where exits cost more than on bare metal.".into());
    }
    // A host whose firmware sets the frequency has no governor.
    if let Ok(governor) =
        fs::read_to_string("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
        && governor.trim() != "performance"
    {
        let governor = governor.trim();
        warnings.push(format!("The governor is {governor}, so the processors' speed can vary."));
    }
    Ok(warnings)
}

fn load_percent() -> Result<u128> {
    let busy_ms = || CpuTimes::now().map(|it| it.busy_ms.iter().sum::<u64>());
    let start = Instant::now();
    let before = busy_ms()?;
    thread::sleep(LOAD_WINDOW);
    Ok(100 * u128::from(busy_ms()?.saturating_sub(before)) / start.elapsed().as_millis())
}

#[cfg(test)]
mod tests {
    #[test]
    fn too_little_room_is_named_with_the_flag_that_mends_it() {
        assert!(super::room("/".as_ref(), 0).is_ok());
        let error = super::room("/".as_ref(), u64::MAX).unwrap_err().to_string();
        assert!(error.contains("--work-dir"), "{error}");
    }
}
