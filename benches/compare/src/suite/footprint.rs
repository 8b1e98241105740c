//! What a VM costs apart from its work: time to start, and memory and CPU at rest.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use turnstile_bare::Line;

use super::{Experiment, load};
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::probe::{CpuMeter, resident_outside_guest};
use crate::target::{Rival, Target};
use crate::vm::{Setup, Vm};
use crate::vmm::MEMORY_MIB;

const FIRST_BYTE: Metric = Metric::cost("Milliseconds");
const RESIDENT: Metric = Metric::cost("Resident MiB");
const ANONYMOUS: Metric = Metric::cost("Anonymous MiB");
const IDLE_CPU: Metric = Metric::cost("CPU µs/s");

/// The kernel frees a VM in the background, which would slow the next one's start.
const TEARDOWN: Duration = Duration::from_millis(20);
/// From the guest's last line until it has surely halted, and all polling has ended.
const WIND_DOWN: Duration = Duration::from_millis(20);

pub fn suite() -> Vec<Box<dyn Experiment>> {
    vec![Box::new(Start), Box::new(Idle)]
}

struct Start;

impl Experiment for Start {
    fn name(&self) -> &'static str {
        "start"
    }

    fn title(&self) -> &'static str {
        "`exec` to the guest's first byte"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![FIRST_BYTE]
    }

    fn targets(&self) -> Vec<Target> {
        vec![Target::relative(FIRST_BYTE, 1.0 / 1.5, Rival::AnyPeer)]
    }

    fn trials_per_round(&self) -> usize {
        3
    }

    fn trial(&self, bench: &Bench, contender: &Contender, _: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        thread::sleep(TEARDOWN);
        let time = Vm::start(bench, program, &[], Setup::default())?.time_to_first_byte()?;
        Ok(vec![(FIRST_BYTE, time.as_secs_f64() * 1e3)])
    }
}

struct Idle;

impl Experiment for Idle {
    fn name(&self) -> &'static str {
        "idle"
    }

    fn title(&self) -> &'static str {
        "A halted guest, after a load"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![RESIDENT, ANONYMOUS, IDLE_CPU]
    }

    fn targets(&self) -> Vec<Target> {
        vec![Target::absolute(RESIDENT, 3.0), Target::absolute(IDLE_CPU, 0.0)]
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let mut vm = Vm::start(bench, program, &[load::first_use(bench, seed)], Setup::default())?;
        vm.wait_for(Line::Idle)?;
        thread::sleep(WIND_DOWN);

        let cpu = CpuMeter::attach(vm.pid())?;
        let (before, start) = (cpu.total()?, Instant::now());
        thread::sleep(2 * Duration::from_millis(bench.millis));
        let busy = (cpu.total()? - before).div_duration_f64(start.elapsed());
        let resident = resident_outside_guest(vm.pid(), MEMORY_MIB)?;
        Ok(vec![
            (RESIDENT, resident.total_kib as f64 / 1024.0),
            (ANONYMOUS, resident.anonymous_kib as f64 / 1024.0),
            (IDLE_CPU, busy * 1e6),
        ])
    }
}
