//! Runs one of the guest's loads in a VM, and meters the VMM meanwhile.

use std::process;
use std::time::Duration;

use anyhow::{Result, ensure};
use turnstile_bare::line::Measured;
use turnstile_bare::pattern::SECTOR_BYTES;
use turnstile_bare::step::{Load, Lookup, OpenFile, Operation};
use turnstile_bare::{Line, Name, PORT_ACCESSES_PER_BYTE, Step, tsc};
use turnstile_harness::usage::{VmmMeter, cpu_time};

use crate::bench::{Bench, SHARED_FILE};
use crate::contender::Group;
use crate::experiment::Trial;
use crate::image;
use crate::metric::{EXITS, Metric, Readings};
use crate::vm::{Setup, Vm};

pub const SPEED: Metric = Metric::gain("Requests/s");
pub const MEDIAN: Metric = Metric::cost("p50 µs");
pub const TAIL: Metric = Metric::cost("p99 µs");
pub const CPU: Metric = Metric::cost("VMM CPU µs");
pub const CPU_WITH_SERVER: Metric = Metric::cost("VMM and server CPU µs");
pub const DOORBELL: Metric = Metric::cost("Doorbell µs");
pub const KICKS: Metric = Metric::cost("Doorbells");
pub const BANDWIDTH: Metric = Metric::gain("MiB/s");
pub const EXITS_PER_MIB: Metric = Metric::cost("Exits/MiB");
pub const MILLISECONDS: Metric = Metric::cost("Milliseconds");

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
    /// The CPU time of this program, which is the host's end of a stream.
    pub own_cpu: Option<Duration>,
    pub exits: Option<u64>,
}

impl Run {
    /// The figures for one request, where the guest sent each in so many `parts`.
    pub fn readings(&self, bench: &Bench, cpu: Metric, parts: u32) -> Readings {
        let measured = &self.measured;
        let requests = measured.requests as f64 / f64::from(parts);
        let mut readings = self.costs(cpu, EXITS, requests);
        readings.extend([
            (SPEED, bench.per_second(requests, measured.cycles)),
            (MEDIAN, bench.micros(measured.p50)),
            (TAIL, bench.micros(measured.p99)),
            (DOORBELL, bench.micros(measured.kick_cycles) / requests),
            (KICKS, measured.kicks as f64 / requests),
        ]);
        readings
    }

    /// The CPU time and the exits for each of so many `units`, as far as they were measured.
    pub fn costs(&self, cpu: Metric, exits: Metric, units: f64) -> Readings {
        let cpu = self.cpu.map(|time| (cpu, time.as_secs_f64() * 1e6 / units));
        let exits = self.exits.map(|count| (exits, count as f64 / units));
        cpu.into_iter().chain(exits).collect()
    }
}

/// Random 4 KiB reads of the cached part of the image, one at a time.
pub fn cached_reads(Trial { bench, seed, .. }: Trial<'_>) -> Load {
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
pub fn first_use(trial: Trial<'_>) -> Step {
    let reads = cached_reads(trial);
    Step::Load(Load { depth: 32, count: 1000, warm_up_millis: 0, settle_millis: 0, ..reads })
}

/// Waits for the end of a load.
pub fn measured(vm: &mut Vm) -> Result<Measured> {
    vm.find(|line| if let Line::Measured(it) = line { Some(it) } else { None })
}

pub fn in_guest(trial: Trial<'_>, step: fn(Load) -> Step, load: Load, setup: Setup) -> Result<Run> {
    let mut request_bytes = load.bytes;
    let mut vm;
    if trial.contender.group() == Group::Share {
        let lookup = Step::Lookup(Lookup { name: Name::new(SHARED_FILE), descend: false });
        let open = Step::OpenFile(OpenFile { writable: load.operation == Operation::Write });
        vm = Vm::start(trial, &[lookup, open, step(load)], setup)?;
        let mounted = vm.find(|line| if let Line::Mounted(it) = line { Some(it) } else { None })?;
        let found = vm.find(|line| if let Line::Found(it) = line { Some(it) } else { None })?;
        ensure!(found.error == 0, "the guest cannot find the image: error {}", found.error);
        request_bytes = request_bytes.min(mounted.request_bytes);
    } else {
        vm = Vm::start(trial, &[step(load)], setup)?;
        vm.wait_for(Line::Started)?;
    }
    let meter = VmmMeter::attach(vm.pid(), vm.server_pid())?;
    let mut read_meters_at = |line| {
        vm.wait_for(line)?;
        let cpu = meter.outside_vcpu()?;
        let exits = trial.bench.exits(vm.pid())?;
        anyhow::Ok(Meters { cpu, exits, tsc: tsc(), own_cpu: cpu_time(process::id())? })
    };
    let before = read_meters_at(Line::Timing)?;
    let after = read_meters_at(Line::Timed)?;
    let measured = measured(&mut vm)?;

    // The readings are one pause further apart than the load is long, unless either was late.
    let pause = load.settle_millis * load.tsc_khz;
    if (after.tsc - before.tsc).abs_diff(measured.cycles + pause) >= pause {
        return Ok(Run { measured, request_bytes, cpu: None, own_cpu: None, exits: None });
    }
    let console_exits = format!("{}\n", Line::Timed).len() as u64 * PORT_ACCESSES_PER_BYTE;
    let exits = after.exits.zip(before.exits).map(|(after, before)| after - before);
    Ok(Run {
        measured,
        request_bytes,
        cpu: Some(after.cpu.saturating_sub(before.cpu)),
        own_cpu: Some(after.own_cpu - before.own_cpu),
        exits: exits.map(|exits| exits.saturating_sub(console_exits)),
    })
}

struct Meters {
    cpu: Duration,
    own_cpu: Duration,
    exits: Option<u64>,
    tsc: u64,
}
