//! One boot of a Linux guest, which does several tasks of one kind.

mod data;
mod files;
mod sockets;

use anyhow::{Result, ensure};
use itertools::Itertools;
use turnstile_harness::vmm::{Device, DiskMode, Machine};

use crate::experiment::{Experiment, Trial};
use crate::guest_files::{TASK_INIT, TASK_ROOT, task_initrd};
use crate::meter::Meter;
use crate::metric::{Metric, Readings};
use crate::task::{Kind, RESULTS, Task, Window};
use crate::vm::{KERNEL_PANIC, MEMORY_MIB, Vm};

pub const INTERRUPTS: Metric = Metric::cost("Interrupts");
/// How many requests, files or MiB the figures are the mean of.
pub const UNITS: Metric = Metric::gain("Measured");

/// What the guest and the host have seen of one task.
struct Outcome {
    task: Task,
    units: usize,
    readings: Readings,
}

/// Returns the readings of each experiment.
pub fn run(trial: Trial<'_>, experiments: &[&Experiment]) -> Result<Vec<Readings>> {
    let loads: Vec<_> = experiments.iter().filter_map(|it| Some((it.name, it.task()?))).collect();
    let tasks: Vec<_> = loads.iter().map(|load| load.1).collect();
    let boot = |devices| measure(trial, &loads, devices);
    let outcomes = match tasks[0].kind() {
        Kind::Socket => sockets::serve(trial, &tasks, boot)?,
        _ => files::provide(trial, &tasks, boot)?,
    };
    Ok(outcomes.into_iter().map(|outcome| outcome.readings).collect())
}

fn measure(trial: Trial<'_>, loads: &[(&str, Task)], devices: Vec<Device>) -> Result<Vec<Outcome>> {
    let bench = trial.bench;
    let mut meter = Meter::new(bench)?;
    let mut vm = Vm::boot(trial, &machine(trial, loads, devices)?)?;
    let spans: Vec<_> = loads.iter().map(|_| meter.window(&mut vm)).collect::<Result<_>>()?;
    let windows = read_results(&mut vm)?;
    ensure!(windows.len() == loads.len(), "the guest has left out tasks");

    let mut outcomes = Vec::new();
    for ((&(name, task), span), window) in loads.iter().zip(spans).zip(windows) {
        span.print_profile(trial, name);
        let units = window.units as f64;
        let mut readings = span.readings(units);
        readings.push((bench.clock.nanoseconds(), span.less_idle(window.nanoseconds) / units));
        readings.push((INTERRUPTS, window.interrupts as f64 / units));
        readings.push((UNITS, units));
        if let Some(p99) = window.p99_ns {
            readings.push((bench.clock.p99(), p99));
        }
        outcomes.push(Outcome { task, units: window.units, readings });
    }
    Ok(outcomes)
}

fn machine(trial: Trial<'_>, loads: &[(&str, Task)], mut devices: Vec<Device>) -> Result<Machine> {
    let bench = trial.bench;
    let linux = bench.linux()?;
    let names = loads.iter().map(|load| load.0).join(",");
    let flags =
        format!("--guest --loads={names} --millis={} --files={}", bench.millis, bench.files);
    devices.insert(0, Device::disk(TASK_ROOT, DiskMode::ReadOnly));
    Ok(Machine {
        kernel: linux.kernel.clone(),
        initrd: Some(task_initrd(loads[0].1.kind()).into()),
        cmdline: format!("{} root=/dev/vda ro init={TASK_INIT} -- {flags}", linux.parameters),
        cpus: 1,
        memory_mib: MEMORY_MIB,
        devices,
        ..Machine::default()
    })
}

fn read_results(vm: &mut Vm) -> Result<Vec<Window>> {
    let mut earlier = String::new();
    loop {
        let line = vm.next_line()?;
        if let Some((_, json)) = line.split_once(RESULTS) {
            return Ok(serde_json::from_str(json)?);
        }
        ensure!(!line.contains(KERNEL_PANIC), "{earlier}");
        earlier = line;
    }
}
