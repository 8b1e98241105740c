//! FastIOV's four changes, all together and each left out, through the passthrough benchmark.

use std::env;

use anyhow::{Result, ensure};
use turnstile_harness::stats::{mean, p99};

use super::crowd::{self, Crowd};
use crate::experiment::Case;
use crate::passthrough::{Bench, MEMORY_MIB, ROWS, Row, STAGES, Setup};
use crate::results::{Measurement, Skip};
use crate::settings::{Settings, Size};
use crate::stack::Stack;
use crate::trial::Trial;

/// The benchmark's rows.
pub const NAMES: [&str; 8] =
    ["none", "plain", "all", "but-open", "but-image", "but-memory", "but-probe", "pool-0"];

pub const VMS: &str = "VMs";
pub const CPU: &str = "CPU time a VM, s";
/// The pool must do again whatever it has saved a start.
pub const CPU_WITH_REFILL: &str = "CPU time a VM with the pool's refill, s";

pub fn case_name(row: &str) -> String {
    format!("ablation {row}")
}

/// The name of the figure for when a stage is done.
pub fn stage_mean(stage: &str) -> String {
    format!("{stage} mean, s")
}

pub fn stage_p99(stage: &str) -> String {
    format!("{stage} p99, s")
}

pub fn cases(settings: &Settings) -> impl Iterator<Item = Case> {
    let names = if settings.size == Size::Tiny { &["all"] } else { &NAMES[..] };
    ROWS.into_iter().filter(|row| names.contains(&row.name)).map(|row| {
        let case =
            Case::new(case_name(row.name), settings.rounds_or(3), move |it| measure(it, row));
        case.only(|it| *it == Stack::Vfio)
    })
}

fn measure(trial: &Trial<'_>, row: Row) -> Result<Measurement> {
    let work_dir = trial.work_dir();
    ensure!(!work_dir.settings.no_sandbox, Skip("it runs only with the sandbox".into()));
    let drives = &work_dir.functions.drives;
    ensure!(!drives.is_empty(), Skip("it takes functions of an NVMe drive".into()));
    let count = u16::try_from(drives.len())?.min(crowd::largest(work_dir.settings).count);
    Crowd { count, memory_mib: MEMORY_MIB }.check_memory(true)?;
    let bench = Bench::prepare(Setup {
        turnstile: env::current_exe()?,
        kernel: work_dir.kernel.clone(),
        cloud_hypervisor: None,
        addresses: drives[..count.into()].to_vec(),
        stop: trial.limits.stop,
    })?;
    let starts = bench.run(row, count.into())?;
    let mut measurement = Measurement::default();
    measurement.counts.insert(VMS.into(), count.into());
    measurement.add(VMS, count.into());
    let refill = starts.fill.as_ref().map_or(0.0, |it| it.cpu_s) / f64::from(count);
    let cpu = mean(starts.vms.iter().map(|it| it.cpu_s)).unwrap_or(f64::NAN);
    measurement.add(CPU, cpu);
    measurement.add(CPU_WITH_REFILL, cpu + refill);
    for stage in STAGES {
        measurement.add(stage_mean(stage), mean(starts.times(stage)).unwrap_or(f64::NAN));
        measurement.add(stage_p99(stage), p99(starts.times(stage)).unwrap_or(f64::NAN));
    }
    Ok(measurement)
}
