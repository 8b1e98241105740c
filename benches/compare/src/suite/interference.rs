//! The latency of cached reads while slow requests share their queue.

use anyhow::{Context, Result};
use turnstile_bare::Step;
use turnstile_bare::step::{Beside, Load};

use super::{Experiment, load};
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::vm::Setup;
use crate::vmm::DiskMode;

const MEAN: Metric = Metric::cost("Mean µs");
const MEDIAN: Metric = Metric::cost("p50 µs");
const TAIL: Metric = Metric::cost("p99 µs");
const WORST: Metric = Metric::cost("Longest µs");
/// Shows that quick reads are not bought by starving the others.
const OTHERS: Metric = Metric::gain("Other requests/s");

struct Interference {
    name: &'static str,
    title: &'static str,
    beside: Beside,
    depth: u16,
    disk: DiskMode,
}

pub fn suite() -> Vec<Box<dyn Experiment>> {
    vec![
        Box::new(Interference {
            name: "beside-flush",
            title: "Cached reads beside flushed writes",
            beside: Beside::Flushes,
            depth: 1,
            disk: DiskMode::Plain,
        }),
        Box::new(Interference {
            name: "beside-cold",
            title: "Cached reads beside cold reads",
            beside: Beside::Reads,
            depth: 4,
            disk: DiskMode::Plain,
        }),
        Box::new(Interference {
            name: "beside-throttled",
            title: "Cached reads beside writes limited to 100 a second",
            beside: Beside::Writes,
            depth: 4,
            disk: DiskMode::WriteIops(100),
        }),
    ]
}

impl Experiment for Interference {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![MEAN, MEDIAN, TAIL, WORST, OTHERS]
    }

    fn admits(&self, contender: &Contender) -> bool {
        let program = contender.program.as_ref();
        program.is_some_and(|it| it.vmm.offers(self.disk))
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let reads = load::cached_reads(bench, seed);
        let load = Load { beside: self.beside, beside_depth: self.depth, ..reads };
        let setup = Setup { disk: self.disk, ..Setup::default() };
        let measured = bench.image.while_cached(|| {
            bench.image.evict_beside()?;
            Ok(load::in_guest(bench, program, Step::Load, load, setup)?.measured)
        })?;
        Ok(vec![
            (MEAN, bench.micros(measured.cycles_per_request)),
            (MEDIAN, bench.micros(measured.p50)),
            (TAIL, bench.micros(measured.p99)),
            (WORST, bench.micros(measured.max)),
            (OTHERS, measured.beside_requests as f64 * 1e6 / bench.micros(measured.cycles)),
        ])
    }
}
