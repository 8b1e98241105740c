//! Runs one of the guest's loads in a VM, and meters the VMM meanwhile.

use std::time::Duration;

use anyhow::{Result, ensure};
use turnstile_bare::line::Measured;
use turnstile_bare::pattern::SECTOR_BYTES;
use turnstile_bare::step::{Load, Lookup, OpenFile, Operation};
use turnstile_bare::{Line, Name, PORT_ACCESSES_PER_BYTE, Step, tsc};

use crate::bench::{Bench, SHARED_FILE};
use crate::contender::Program;
use crate::image;
use crate::metric::{Metric, Readings};
use crate::probe::{CpuMeter, own_time};
use crate::roster::Storage;
use crate::vm::{Setup, Vm};

pub const SPEED: Metric = Metric::gain("Requests/s");
pub const MEDIAN: Metric = Metric::cost("p50 µs");
pub const TAIL: Metric = Metric::cost("p99 µs");
pub const CPU: Metric = Metric::cost("VMM CPU µs");
pub const CPU_WITH_SERVER: Metric = Metric::cost("VMM and server CPU µs");
pub const DOORBELL: Metric = Metric::cost("Doorbell µs");
pub const KICKS: Metric = Metric::cost("Doorbells");
pub const EXITS: Metric = Metric::cost("Exits");

/// Long enough for every buffer to be faulted in, and for adaptive polling to adapt.
const WARM_UP_MILLIS: u64 = 30;
/// The guest pauses this long on either side of the timed part, while the meters are read.
const SETTLE_MILLIS: u64 = 10;

pub struct Run {
    pub measured: Measured,
    /// Less than the load asked for, if a server takes no more.
    pub request_bytes: u32,
    /// The CPU time of the VMM and any server, without the vCPU's thread. `None` if the meters were
    /// read too late.
    pub cpu: Option<Duration>,
    /// That of this program, which is the host's end of a stream.
    pub own_cpu: Option<Duration>,
    pub exits: Option<u64>,
}

impl Run {
    /// The figures for one request, where the guest sent each in so many `parts`.
    pub fn readings(&self, bench: &Bench, cpu_metric: Metric, parts: u32) -> Readings {
        let Self { measured, cpu, exits, .. } = self;
        let requests = measured.requests as f64 / f64::from(parts);
        let mut readings = vec![
            (SPEED, requests * 1e6 / bench.micros(measured.cycles)),
            (MEDIAN, bench.micros(measured.p50)),
            (TAIL, bench.micros(measured.p99)),
            (DOORBELL, bench.micros(measured.kick_cycles) / requests),
            (KICKS, measured.kicks as f64 / requests),
        ];
        readings.extend(cpu.map(|time| (cpu_metric, time.as_secs_f64() * 1e6 / requests)));
        readings.extend(exits.map(|exits| (EXITS, exits as f64 / requests)));
        readings
    }
}

/// Random 4 KiB reads of the cached part of the image, one at a time.
pub fn cached_reads(bench: &Bench, seed: u64) -> Load {
    Load {
        millis: bench.millis,
        warm_up_millis: WARM_UP_MILLIS,
        settle_millis: SETTLE_MILLIS,
        tsc_khz: bench.tsc_khz,
        sectors: image::HOT.end / u64::from(SECTOR_BYTES),
        seed,
        ..Load::default()
    }
}

/// A few reads, so that whatever a VMM allocates or starts on first use is there.
pub fn first_use(bench: &Bench, seed: u64) -> Step {
    let reads = cached_reads(bench, seed);
    Step::Load(Load { depth: 32, count: 1000, warm_up_millis: 0, settle_millis: 0, ..reads })
}

/// Waits for the end of a load.
pub fn measured(vm: &mut Vm) -> Result<Measured> {
    vm.find(|line| if let Line::Measured(it) = line { Some(it) } else { None })
}

pub fn in_guest(
    bench: &Bench,
    program: &Program,
    step: fn(Load) -> Step,
    load: Load,
    setup: Setup,
) -> Result<Run> {
    let (mut vm, request_bytes) = if matches!(program.storage, Storage::Disk | Storage::Stream) {
        let mut vm = Vm::start(bench, program, &[step(load)], setup)?;
        vm.wait_for(Line::Started)?;
        (vm, load.bytes)
    } else {
        start_on_share(bench, program, step(load), load, setup)?
    };
    let pid = vm.pid();
    let cpu = CpuMeter::attach(pid)?.with_servers(pid, vm.server_pid())?;
    let exits = || bench.kvm.as_ref().ok().map(|kvm| kvm.exits(pid)).transpose();

    vm.wait_for(Line::Timing)?;
    let (cpu_before, exits_before, start) = (cpu.outside_vcpu()?, exits()?, tsc());
    let own_before = own_time();
    vm.wait_for(Line::Timed)?;
    let (cpu_after, exits_after, end) = (cpu.outside_vcpu()?, exits()?, tsc());
    let own_cpu = own_time() - own_before;
    let measured = measured(&mut vm)?;

    // The readings are one pause further apart than the load is long, unless either was late.
    let pause = load.settle_millis * load.tsc_khz;
    let punctual = (end - start).abs_diff(measured.cycles + pause) < pause;
    let console_exits = format!("{}\n", Line::Timed).len() as u64 * PORT_ACCESSES_PER_BYTE;
    let exits = exits_after.zip(exits_before).map(|(after, before)| after - before);
    Ok(Run {
        measured,
        request_bytes,
        cpu: punctual.then(|| cpu_after.saturating_sub(cpu_before)),
        own_cpu: punctual.then_some(own_cpu),
        exits: exits.filter(|_| punctual).map(|exits| exits.saturating_sub(console_exits)),
    })
}

/// Has the guest open the image before `step`. Also returns the size that its requests will have.
fn start_on_share(
    bench: &Bench,
    program: &Program,
    step: Step,
    load: Load,
    setup: Setup,
) -> Result<(Vm, u32)> {
    let lookup = Step::Lookup(Lookup { name: Name::new(SHARED_FILE), descend: false });
    let open = Step::OpenFile(OpenFile { writable: load.operation == Operation::Write });
    let mut vm = Vm::start(bench, program, &[lookup, open, step], setup)?;
    let mounted = vm.find(|line| if let Line::Mounted(it) = line { Some(it) } else { None })?;
    let found = vm.find(|line| if let Line::Found(it) = line { Some(it) } else { None })?;
    ensure!(found.error == 0, "the guest cannot find the image: error {}", found.error);
    Ok((vm, load.bytes.min(mounted.request_bytes)))
}
