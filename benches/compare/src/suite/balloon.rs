//! How much of the memory that a Linux guest frees the host gets back, by free page reporting.
//!
//! The figure is how far the VMM's resident set has fallen 10 s after a process with 400 MiB has
//! ended, in a guest with 640 MiB. Memory that the guest had freed earlier can take it past 100%.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use turnstile_harness::usage::resident_mib;
use turnstile_harness::vmm::{Device, Vmm};

use crate::contender::{Attachment, Contender, Group, Memory, Runtime};
use crate::experiment::{Experiment, Need, Trial};
use crate::guest_files::GREETING_FILE;
use crate::instance::linux;
use crate::metric::{Metric, Readings};
use crate::target::Target;

const RETURNED: Metric = Metric::gain("% back after 10 s");
const SECONDS: Metric = Metric::cost("Seconds to 90%");

const GUEST_MIB: u64 = 640;
const FREED_MIB: u32 = 400;
const GOAL_PERCENT: f64 = 90.0;
const WATCH: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_millis(100);

pub fn suite() -> Vec<Experiment> {
    let label = ("balloon", "A Linux guest frees 400 MiB");
    vec![Experiment {
        targets: vec![Target::absolute(RETURNED, GOAL_PERCENT)],
        needs: vec![Need::Kernel, Need::Root],
        admits: Box::new(takes_part),
        ..Experiment::new(label, Group::Snapshot, &[RETURNED, SECONDS], measure)
    }]
}

/// The peers' other modes change nothing for a balloon.
fn takes_part(contender: &Contender) -> bool {
    match contender.runtime {
        Runtime::Vm(Vmm::Turnstile { .. }) => contender.is_saved(),
        Runtime::Vm(Vmm::Firecracker { pci, .. }) => !pci,
        _ => contender.attachment == Attachment::Saved(Memory::Private),
    }
}

fn measure(trial: Trial<'_>) -> Result<Readings> {
    // `dd` holds its buffer for as long as the pipe is open and full.
    let script = format!(
        "cat {GREETING_FILE}; read _; exec 3<&0
         dd if=/dev/zero bs={FREED_MIB}M count=1 2>/dev/null |
             {{ head -c 1 >/dev/null; echo filled; read _ <&3; }}
         echo freed; read _"
    );
    let mut machine = linux::machine(trial, GUEST_MIB)?;
    machine.devices.push(Device::Balloon);
    let mut instance = linux::boot(trial, machine, &["sh", "-c", &script])?;
    let pid = instance.vm.pid();

    instance.exchange("", "filled")?;
    let full = resident_mib(pid)?;
    ensure!(full > FREED_MIB.into(), "the VMM holds only {full} MiB");
    instance.exchange("", "freed")?;

    let freed = Instant::now();
    let mut readings = Vec::new();
    let mut percent = 0.0;
    while freed.elapsed() + INTERVAL < WATCH {
        thread::sleep(INTERVAL);
        percent = 100.0 * (full - resident_mib(pid)?) / f64::from(FREED_MIB);
        if percent >= GOAL_PERCENT && readings.is_empty() {
            readings.push((SECONDS, freed.elapsed().as_secs_f64()));
        }
    }
    readings.push((RETURNED, percent));
    Ok(readings)
}
