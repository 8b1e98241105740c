//! Many VMs on one host: at rest, and with more to do than there are CPUs.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use turnstile_bare::step::Load;
use turnstile_bare::{Line, Step};
use turnstile_harness::usage::{Resident, times_scheduled};
use turnstile_harness::vmm::{DiskMode, Vmm};

use super::load::{self, SPEED};
use crate::contender::{Contender, Group, Runtime};
use crate::experiment::{Experiment, Trial};
use crate::metric::{Metric, Readings};
use crate::target::{Rival, Target};
use crate::vm::{MEMORY_MIB, Setup, Vm};

const IDLE_VMS: u32 = 100;
const BUSY_VMS: u64 = 8;

const WAKE_UPS: Metric = Metric::cost("Wake-ups/s");
const FIRST_HALF: Metric = Metric::cost("MiB a VM, of the first 50");
const SECOND_HALF: Metric = Metric::cost("Of the next 50");
const GROWTH: Metric = Metric::cost("Next 50 over first 50");

/// What a VMM or KVM puts off after a start is done by then.
const SETTLE: Duration = Duration::from_millis(500);
const WATCH: Duration = Duration::from_secs(2);
/// The last of the busy VMs has started by then.
const WARM_UP_MILLIS: u64 = 700;

pub fn suite() -> Vec<Experiment> {
    let metrics = &[WAKE_UPS, FIRST_HALF, SECOND_HALF, GROWTH];
    let idle = Experiment {
        targets: vec![
            Target::absolute(WAKE_UPS, 0.0),
            Target::absolute(GROWTH, 1.05),
            Target::relative(SECOND_HALF, 1.0, Rival::Firecracker),
        ],
        admits: Box::new(starts_quickly),
        ..Experiment::new(("crowd-idle", "100 halted guests"), Group::Disk, metrics, watch_idle)
    };
    let busy = |label, depth, lead| Experiment {
        targets: vec![Target::relative(SPEED, lead, Rival::Firecracker)],
        admits: Box::new(starts_quickly),
        ..Experiment::new(label, Group::Disk, &[SPEED], move |trial| time_busy(trial, depth))
    };
    vec![
        idle,
        busy(("crowd-busy-1", "8 busy VMs, depth 1"), 1, 1.0),
        busy(("crowd-busy-32", "8 busy VMs, depth 32"), 32, 1.2),
    ]
}

fn starts_quickly(contender: &Contender) -> bool {
    !matches!(contender.runtime, Runtime::Host | Runtime::Vm(Vmm::Qemu(_)))
}

fn start(trial: Trial<'_>, steps: &[Step]) -> Result<Vm> {
    Vm::start(trial, steps, Setup { disk: DiskMode::ReadOnly, ..Setup::default() })
}

fn watch_idle(trial: Trial<'_>) -> Result<Readings> {
    let mut vms = Vec::new();
    let mut add_half = || -> Result<f64> {
        for _ in 0..IDLE_VMS / 2 {
            let mut vm = start(trial, &[load::first_use(trial)])?;
            vm.wait_for(Line::Idle)?;
            vms.push(vm);
        }
        let share = |vm: &Vm| Ok(Resident::outside_guest(vm.pid(), MEMORY_MIB)?.proportional_mib);
        Ok(vms.iter().map(share).sum::<Result<f64>>()? / f64::from(IDLE_VMS / 2))
    };
    let first = add_half()?;
    let second = add_half()? - first;

    let wake_ups = || vms.iter().map(|vm| times_scheduled(vm.pid())).sum::<Result<u64>>();
    thread::sleep(SETTLE);
    let before = wake_ups()?;
    thread::sleep(WATCH);
    let rate = wake_ups()?.abs_diff(before) as f64 / WATCH.as_secs_f64();
    Ok(vec![(WAKE_UPS, rate), (FIRST_HALF, first), (SECOND_HALF, second), (GROWTH, second / first)])
}

fn time_busy(trial: Trial<'_>, depth: u16) -> Result<Readings> {
    let timed = Load {
        depth,
        warm_up_millis: WARM_UP_MILLIS,
        settle_millis: 0,
        millis: trial.bench.millis * BUSY_VMS,
        ..load::cached_reads(trial)
    };
    // Each VM goes on until all are done, so that the last has no easier time.
    let steps = [timed, Load { millis: 10 * timed.millis, ..timed }].map(Step::Load);
    trial.bench.image.while_cached(|| {
        let mut vms: Vec<_> = (0..BUSY_VMS).map(|_| start(trial, &steps)).collect::<Result<_>>()?;
        let mut speed = 0.0;
        for vm in &mut vms {
            let measured = load::measured(vm)?;
            speed += trial.bench.per_second(measured.requests as f64, measured.cycles);
        }
        Ok(vec![(SPEED, speed)])
    })
}
