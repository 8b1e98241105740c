//! The stream of the bare-metal guest, which times it. Both ends check every byte.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use turnstile_bare::step::Load;
use turnstile_bare::{Step, peer};

use super::{BANDWIDTH, CPU, EXITS, HOST_CPU, KICKS, MIB, Stream};
use crate::bench::Bench;
use crate::contender::Program;
use crate::metric::Readings;
use crate::suite::load::{self, Run};
use crate::vm::Setup;

pub fn measure(
    stream: &Stream,
    bench: &Bench,
    program: &Program,
    listener: OwnedFd,
) -> Result<Readings> {
    let load = Load {
        operation: stream.operation,
        bytes: MIB,
        millis: bench.millis,
        // Both grow with `--millis`, which a slow host needs more of.
        warm_up_millis: bench.millis / 5,
        settle_millis: (bench.millis / 20).max(10),
        tsc_khz: bench.tsc_khz,
        ..Load::default()
    };
    let setup = Setup { connect: stream.connect, ..Setup::default() };
    let host = thread::spawn(move || peer::accept::<File>(listener).and_then(peer::serve));
    let run = load::in_guest(bench, program, Step::StreamLoad, load, setup);
    // If the guest failed first, the thread is left to time out.
    if run.is_ok() || host.is_finished() {
        let served = host.join().expect("the host's end does not panic");
        served.with_context(|| match &run {
            Ok(_) => "at the host's end".into(),
            Err(error) => format!("{error:#}; at the host's end"),
        })?;
    }

    let Run { measured, cpu, own_cpu, exits, .. } = run?;
    let micros = |time: Option<Duration>| time.map(|time| time.as_secs_f64() * 1e6);
    let costs = [
        (CPU, micros(cpu)),
        (HOST_CPU, micros(own_cpu)),
        (KICKS, Some(measured.kicks as f64)),
        (EXITS, exits.map(|exits| exits as f64)),
    ];
    let mib = measured.requests as f64;
    let costs = costs.into_iter().filter_map(|(metric, cost)| Some((metric, cost? / mib)));
    Ok(costs.chain([(BANDWIDTH, mib * 1e6 / bench.micros(measured.cycles))]).collect())
}
