//! Random reads and writes of a cached image: speed, and what it costs the host.

use anyhow::{Result, ensure};
use turnstile_bare::Step;
use turnstile_bare::step::Operation::{Read, Write};
use turnstile_bare::step::{Load, Operation};

use super::load::{self, CPU, DOORBELL, EXITS, KICKS, MEDIAN, SPEED, TAIL};
use super::{Experiment, native};
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::target::Rival::{AnyPeer, Firecracker};
use crate::target::{LEVEL, Rival, Target};
use crate::vm::Setup;

const SMALL: u32 = 4 << 10;
const LARGE: u32 = 1 << 20;

#[derive(Clone, Copy)]
struct Shape {
    bytes: u32,
    depth: u16,
    /// 0 for flat out.
    per_second: u64,
}

const SINGLE: Shape = Shape { bytes: SMALL, depth: 1, per_second: 0 };
const DEEP: Shape = Shape { depth: 32, ..SINGLE };
const BULK: Shape = Shape { bytes: LARGE, depth: 4, ..SINGLE };
const PACED: Shape = Shape { per_second: 1000, ..SINGLE };

struct Block {
    name: &'static str,
    title: &'static str,
    operation: Operation,
    shape: Shape,
    leads: Vec<Target>,
}

/// Turnstile is to be so many times as fast.
const fn lead(times: f64, rival: Rival) -> Target {
    Target::relative(SPEED, times, rival)
}

pub fn suite() -> Vec<Box<dyn Experiment>> {
    let block = |name, title, operation, shape, leads: &[Target]| {
        Box::new(Block { name, title, operation, shape, leads: leads.into() }) as _
    };
    let single_reads = [
        lead(8.0, Firecracker),
        lead(2.0, AnyPeer),
        lead(15.0, Firecracker).with_mmap(),
        lead(4.0, AnyPeer).with_mmap(),
    ];
    let deep_reads = [lead(1.2, AnyPeer), lead(2.5, AnyPeer).with_mmap()];
    vec![
        block("read-1", "4 KiB read, depth 1", Read, SINGLE, &single_reads),
        block("write-1", "4 KiB write, depth 1", Write, SINGLE, &[lead(5.0, AnyPeer)]),
        block("read-32", "4 KiB read, depth 32", Read, DEEP, &deep_reads),
        block("write-32", "4 KiB write, depth 32", Write, DEEP, &[lead(1.5, AnyPeer)]),
        block("read-large", "1 MiB read, depth 4", Read, BULK, &[lead(LEVEL, AnyPeer)]),
        block("write-large", "1 MiB write, depth 4", Write, BULK, &[lead(LEVEL, AnyPeer)]),
        block("read-paced", "4 KiB read, 1,000 a second", Read, PACED, &[]),
        block("write-paced", "4 KiB write, 1,000 a second", Write, PACED, &[]),
    ]
}

impl Experiment for Block {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![SPEED, MEDIAN, TAIL, CPU, DOORBELL, KICKS, EXITS]
    }

    fn targets(&self) -> Vec<Target> {
        [&self.leads[..], &[Target::relative(CPU, 1.0, Firecracker)]].concat()
    }

    fn admits(&self, _: &Contender) -> bool {
        true
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let Self { operation, shape: Shape { bytes, depth, per_second }, .. } = *self;
        let millis = if per_second == 0 { bench.millis } else { 2 * bench.millis };
        let load =
            Load { operation, bytes, depth, per_second, millis, ..load::cached_reads(bench, seed) };
        let run = bench.image.while_cached(|| {
            if operation == Write {
                bench.image.rewrite_hot()?;
            }
            match &contender.program {
                Some(program) => load::in_guest(bench, program, Step::Load, load, Setup::default()),
                None => native::run(&bench.image, load),
            }
        })?;
        ensure!(run.measured.requests != 0, "no request completed");
        native::check_writes(&bench.image, load, run.measured.requests)?;
        let mut readings = run.readings(bench, CPU, 1);
        if contender.program.is_none() {
            readings.retain(|(metric, _)| ![DOORBELL, KICKS].contains(metric));
        }
        Ok(readings)
    }
}
