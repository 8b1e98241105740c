//! The latency of cached reads while slow requests share their queue.

use anyhow::Result;
use turnstile_bare::Step;
use turnstile_bare::step::{Beside, Load};
use turnstile_harness::vmm::DiskMode::{self, Cached, WriteIops};

use super::load::{self, MEDIAN, TAIL};
use crate::contender::Group;
use crate::experiment::{Experiment, Trial};
use crate::metric::{Metric, Readings};
use crate::vm::Setup;

const MEAN: Metric = Metric::cost("Mean µs");
const WORST: Metric = Metric::cost("Longest µs");
/// Shows that quick reads are not bought by starving the others.
const OTHERS: Metric = Metric::gain("Other requests/s");

pub fn suite() -> Vec<Experiment> {
    let experiment = |label, beside, depth, disk| Experiment {
        admits: Box::new(move |contender| !contender.is_host() && contender.offers(disk)),
        ..Experiment::new(label, Group::Disk, &[MEAN, MEDIAN, TAIL, WORST, OTHERS], move |trial| {
            measure(trial, beside, depth, disk)
        })
    };
    let throttled = ("beside-throttled", "Cached reads beside writes limited to 100 a second");
    vec![
        experiment(
            ("beside-flush", "Cached reads beside flushed writes"),
            Beside::Flushes,
            1,
            Cached,
        ),
        experiment(("beside-cold", "Cached reads beside cold reads"), Beside::Reads, 4, Cached),
        experiment(throttled, Beside::Writes, 4, WriteIops(100)),
    ]
}

fn measure(trial: Trial<'_>, beside: Beside, depth: u16, disk: DiskMode) -> Result<Readings> {
    let bench = trial.bench;
    let load = Load { beside, beside_depth: depth, ..load::cached_reads(trial) };
    let measured = bench.image.while_cached(|| {
        bench.image.evict_beside()?;
        Ok(load::in_guest(trial, Step::Load, load, Setup { disk, ..Setup::default() })?.measured)
    })?;
    Ok(vec![
        (MEAN, bench.micros(measured.cycles_per_request)),
        (MEDIAN, bench.micros(measured.p50)),
        (TAIL, bench.micros(measured.p99)),
        (WORST, bench.micros(measured.max)),
        (OTHERS, bench.per_second(measured.beside_requests as f64, measured.cycles)),
    ])
}
