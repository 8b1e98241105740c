//! What a VM costs apart from its work: time to start, and memory and CPU at rest.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use turnstile_bare::Line;
use turnstile_harness::usage::{Resident, cpu_time};

use super::load::{self, MILLISECONDS};
use crate::contender::Group;
use crate::experiment::{Experiment, Trial};
use crate::metric::{Metric, Readings};
use crate::target::{Rival, Target};
use crate::vm::{MEMORY_MIB, Setup, Vm};

const RESIDENT: Metric = Metric::cost("Resident MiB");
const ANONYMOUS: Metric = Metric::cost("Anonymous MiB");
const IDLE_CPU: Metric = Metric::cost("CPU µs/s");

/// The kernel frees a VM in the background, which would slow the next one's start.
const TEARDOWN: Duration = Duration::from_millis(20);
/// From the guest's last line until it has surely halted, and all polling has ended.
const SETTLE: Duration = Duration::from_millis(20);

pub fn suite() -> Vec<Experiment> {
    let start = ("start", "`exec` to the guest's first byte");
    let idle = ("idle", "A halted guest, after a load");
    vec![
        Experiment {
            targets: vec![Target::relative(MILLISECONDS, 1.0 / 1.5, Rival::AnyPeer)],
            trials_per_round: 3,
            ..Experiment::new(start, Group::Disk, &[MILLISECONDS], time_start)
        },
        Experiment {
            targets: vec![Target::absolute(RESIDENT, 3.0), Target::absolute(IDLE_CPU, 0.0)],
            ..Experiment::new(idle, Group::Disk, &[RESIDENT, ANONYMOUS, IDLE_CPU], watch_idle)
        },
    ]
}

fn time_start(trial: Trial<'_>) -> Result<Readings> {
    thread::sleep(TEARDOWN);
    let time = Vm::start(trial, &[], Setup::default())?.time_to_first_byte()?;
    Ok(vec![(MILLISECONDS, time.as_secs_f64() * 1e3)])
}

fn watch_idle(trial: Trial<'_>) -> Result<Readings> {
    let mut vm = Vm::start(trial, &[load::first_use(trial)], Setup::default())?;
    vm.wait_for(Line::Idle)?;
    thread::sleep(SETTLE);

    let before = cpu_time(vm.pid())?;
    let start = Instant::now();
    thread::sleep(2 * Duration::from_millis(trial.bench.millis));
    let busy = (cpu_time(vm.pid())? - before).div_duration_f64(start.elapsed());
    let Resident { total_mib, anonymous_mib, .. } = Resident::outside_guest(vm.pid(), MEMORY_MIB)?;
    Ok(vec![(RESIDENT, total_mib), (ANONYMOUS, anonymous_mib), (IDLE_CPU, busy * 1e6)])
}
