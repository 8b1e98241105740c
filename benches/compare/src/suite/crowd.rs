//! Many VMs on one host: at rest, and with more to do than there are CPUs.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use turnstile_bare::step::Load;
use turnstile_bare::{Line, Step};

use super::Experiment;
use super::load::{self, SPEED};
use crate::bench::Bench;
use crate::contender::{Contender, Program};
use crate::metric::{Metric, Readings};
use crate::probe::{resident_outside_guest, times_scheduled};
use crate::target::{Rival, Target};
use crate::vm::{Setup, Vm};
use crate::vmm::{DiskMode, MEMORY_MIB, Vmm};

const IDLE_VMS: usize = 100;
const BUSY_VMS: usize = 8;

const WAKE_UPS: Metric = Metric::cost("Wake-ups/s");
const FIRST_HALF: Metric = Metric::cost("MiB a VM, of the first 50");
const SECOND_HALF: Metric = Metric::cost("Of the next 50");
const GROWTH: Metric = Metric::cost("Next 50 over first 50");

/// What a VMM or KVM puts off after a start is done by then.
const WIND_DOWN: Duration = Duration::from_millis(500);
const WATCH: Duration = Duration::from_secs(2);
/// The last of the busy VMs has started by then.
const WARM_UP_MILLIS: u64 = 700;

pub fn suite() -> Vec<Box<dyn Experiment>> {
    vec![
        Box::new(Idle),
        Box::new(Busy { name: "crowd-busy-1", title: "8 busy VMs, depth 1", depth: 1 }),
        Box::new(Busy { name: "crowd-busy-32", title: "8 busy VMs, depth 32", depth: 32 }),
    ]
}

fn start(bench: &Bench, program: &Program, steps: &[Step]) -> Result<Vm> {
    Vm::start(bench, program, steps, Setup { disk: DiskMode::ReadOnly, ..Setup::default() })
}

/// So many of QEMU take too long to start.
fn is_light(contender: &Contender) -> bool {
    contender.program.as_ref().is_some_and(|program| !matches!(program.vmm, Vmm::Qemu))
}

struct Idle;

impl Experiment for Idle {
    fn name(&self) -> &'static str {
        "crowd-idle"
    }

    fn title(&self) -> &'static str {
        "100 halted guests"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![WAKE_UPS, FIRST_HALF, SECOND_HALF, GROWTH]
    }

    fn targets(&self) -> Vec<Target> {
        vec![Target::absolute(WAKE_UPS, 0.0), Target::absolute(GROWTH, 1.05)]
    }

    fn admits(&self, contender: &Contender) -> bool {
        is_light(contender)
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let mut vms = Vec::new();
        let mut add_half = || -> Result<f64> {
            for _ in 0..IDLE_VMS / 2 {
                let mut vm = start(bench, program, &[load::first_use(bench, seed)])?;
                vm.wait_for(Line::Idle)?;
                vms.push(vm);
            }
            let share =
                |vm: &Vm| Ok(resident_outside_guest(vm.pid(), MEMORY_MIB)?.proportional_kib);
            let kib = vms.iter().map(share).sum::<Result<u64>>()?;
            Ok(kib as f64 / 1024.0 / (IDLE_VMS / 2) as f64)
        };
        let first = add_half()?;
        let second = add_half()? - first;

        let wake_ups = || vms.iter().map(|vm| times_scheduled(vm.pid())).sum::<Result<u64>>();
        thread::sleep(WIND_DOWN);
        let before = wake_ups()?;
        thread::sleep(WATCH);
        let rate = wake_ups()?.abs_diff(before) as f64 / WATCH.as_secs_f64();
        Ok(vec![
            (WAKE_UPS, rate),
            (FIRST_HALF, first),
            (SECOND_HALF, second),
            (GROWTH, second / first),
        ])
    }
}

struct Busy {
    name: &'static str,
    title: &'static str,
    depth: u16,
}

impl Experiment for Busy {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![SPEED]
    }

    fn targets(&self) -> Vec<Target> {
        vec![Target::relative(SPEED, 1.0, Rival::Firecracker)]
    }

    fn admits(&self, contender: &Contender) -> bool {
        is_light(contender)
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let timed = Load {
            depth: self.depth,
            warm_up_millis: WARM_UP_MILLIS,
            settle_millis: 0,
            millis: bench.millis * BUSY_VMS as u64,
            ..load::cached_reads(bench, seed)
        };
        // Each goes on until all are done, so that the last has no easier time.
        let steps = [timed, Load { millis: 10 * timed.millis, ..timed }].map(Step::Load);
        bench.image.while_cached(|| {
            let vms = (0..BUSY_VMS).map(|_| start(bench, program, &steps));
            let mut vms = vms.collect::<Result<Vec<_>>>()?;
            let speed = |vm: &mut Vm| {
                let measured = load::measured(vm)?;
                Ok(measured.requests as f64 * 1e6 / bench.micros(measured.cycles))
            };
            Ok(vec![(SPEED, vms.iter_mut().map(speed).sum::<Result<f64>>()?)])
        })
    }
}
