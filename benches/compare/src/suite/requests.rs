//! Requests for a cached image, as a disk or as a file of a share: speed, and cost to the host.

use anyhow::{Result, ensure};
use turnstile_bare::Step;
use turnstile_bare::step::Load;
use turnstile_bare::step::Operation::{self, Read, Write};

use super::load::{self, CPU, CPU_WITH_SERVER, DOORBELL, KICKS, MEDIAN, SPEED, TAIL};
use super::native;
use crate::contender::{Group, Remedy};
use crate::experiment::{Experiment, Label, Trial};
use crate::metric::{EXITS, Metric, Readings};
use crate::target::Rival::{AnyPeer, Firecracker};
use crate::target::{LEVEL, Rival, Target};
use crate::vm::Setup;

#[derive(Clone, Copy, PartialEq)]
struct Shape {
    bytes: u32,
    depth: u16,
    /// 0 for as many as possible.
    per_second: u64,
}

const SINGLE: Shape = Shape { bytes: 4 << 10, depth: 1, per_second: 0 };
const DEEP: Shape = Shape { depth: 32, ..SINGLE };
const LARGE: Shape = Shape { bytes: 1 << 20, depth: 4, ..SINGLE };
const PACED: Shape = Shape { per_second: 1000, ..SINGLE };

/// Turnstile is to be so many times as fast.
const fn lead(times: f64, rival: Rival) -> Target {
    Target::relative(SPEED, times, rival)
}

pub fn on_disk() -> Vec<Experiment> {
    let single_reads = [lead(10.0, Firecracker), lead(3.0, AnyPeer)];
    vec![
        disk(("read-1", "4 KiB read, depth 1"), Read, SINGLE, &single_reads),
        disk(("write-1", "4 KiB write, depth 1"), Write, SINGLE, &[lead(5.0, AnyPeer)]),
        disk(("read-32", "4 KiB read, depth 32"), Read, DEEP, &[lead(2.0, AnyPeer)]),
        disk(("write-32", "4 KiB write, depth 32"), Write, DEEP, &[lead(1.5, AnyPeer)]),
        disk(("read-large", "1 MiB read, depth 4"), Read, LARGE, &[lead(LEVEL, AnyPeer)]),
        disk(("write-large", "1 MiB write, depth 4"), Write, LARGE, &[lead(LEVEL, AnyPeer)]),
        disk(("read-paced", "4 KiB read, 1,000 a second"), Read, PACED, &[]),
        disk(("write-paced", "4 KiB write, 1,000 a second"), Write, PACED, &[]),
    ]
}

pub fn on_share() -> Vec<Experiment> {
    let file = |label, operation, shape, lead| share(label, Step::FileLoad, operation, shape, lead);
    vec![
        file(("fs-read-1", "Share: 4 KiB read, depth 1"), Read, SINGLE, Some(3.0)),
        file(("fs-read-32", "Share: 4 KiB read, depth 32"), Read, DEEP, Some(1.5)),
        share(("fs-lookup", "Share: lookup"), Step::LookupLoad, Read, SINGLE, Some(1.5)),
        share(("fs-getattr", "Share: getattr"), Step::GetattrLoad, Read, SINGLE, Some(1.5)),
        file(("fs-read-large", "Share: 1 MiB read, depth 4"), Read, LARGE, Some(1.0)),
        file(("fs-write-large", "Share: 1 MiB write, depth 4"), Write, LARGE, Some(1.0)),
        file(("fs-read-paced", "Share: 4 KiB read, 1,000 a second"), Read, PACED, None),
    ]
}

fn disk(label: Label, operation: Operation, shape: Shape, leads: &[Target]) -> Experiment {
    let metrics = &[SPEED, MEDIAN, TAIL, CPU, DOORBELL, KICKS, EXITS];
    Experiment {
        targets: [leads, &[Target::relative(CPU, 1.0, Firecracker)]].concat(),
        admits: Box::new(|_| true),
        ..Experiment::new(label, Group::Disk, metrics, move |trial| {
            measure(trial, Step::Load, operation, shape, CPU)
        })
    }
}

fn share(
    label: Label,
    step: fn(Load) -> Step,
    operation: Operation,
    shape: Shape,
    times_the_best_peer: Option<f64>,
) -> Experiment {
    let metrics = &[SPEED, MEDIAN, TAIL, CPU_WITH_SERVER, DOORBELL, KICKS, EXITS];
    Experiment {
        targets: Vec::from_iter(times_the_best_peer.map(|times| lead(times, AnyPeer))),
        // A remedy is switched off only where it plays a part.
        admits: Box::new(move |contender| match contender.missing_remedy() {
            None | Some(Remedy::Polling) => true,
            Some(Remedy::LargeRequests | Remedy::HugeGuestPages) => shape == LARGE,
            Some(Remedy::HugeDax | Remedy::EagerDax) => false,
        }),
        ..Experiment::new(label, Group::Share, metrics, move |trial| {
            measure(trial, step, operation, shape, CPU_WITH_SERVER)
        })
    }
}

fn measure(
    trial: Trial<'_>,
    step: fn(Load) -> Step,
    operation: Operation,
    Shape { bytes, depth, per_second }: Shape,
    cpu: Metric,
) -> Result<Readings> {
    let Trial { bench, contender, .. } = trial;
    let millis = if per_second == 0 { bench.millis } else { 2 * bench.millis };
    let load = Load { operation, bytes, depth, per_second, millis, ..load::cached_reads(trial) };
    let run = bench.image.while_cached(|| {
        if operation == Write {
            bench.image.rewrite_hot()?;
        }
        if contender.is_host() {
            native::run(&bench.image, load)
        } else {
            load::in_guest(trial, step, load, Setup::default())
        }
    })?;
    ensure!(run.measured.requests != 0, "no request completed");
    let sent = Load { bytes: run.request_bytes, ..load };
    native::check_writes(&bench.image, sent, run.measured.requests)?;

    // A server may take a request only in parts, whose latency is not that of the whole.
    let parts = load.bytes / sent.bytes;
    let mut readings = run.readings(bench, cpu, parts);
    if parts > 1 {
        readings.retain(|(metric, _)| ![MEDIAN, TAIL].contains(metric));
    }
    if contender.is_host() {
        readings.retain(|(metric, _)| ![DOORBELL, KICKS].contains(metric));
    }
    Ok(readings)
}
