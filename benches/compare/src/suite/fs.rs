//! FUSE requests for one cached file of a share: speed, and what it costs the host.

use anyhow::{Context, Result, ensure};
use turnstile_bare::Step;
use turnstile_bare::step::Load;
use turnstile_bare::step::Operation::{self, Read, Write};

use super::load::{self, CPU_WITH_SERVER, DOORBELL, EXITS, KICKS, MEDIAN, SPEED, TAIL};
use super::{Experiment, native};
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::roster::{Field, Remedy};
use crate::target::{Rival, Target};
use crate::vm::Setup;

const SMALL: u32 = 4 << 10;
const LARGE: u32 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    Transfer(Operation, u32),
    PacedReads,
    Lookup,
    Getattr,
}

struct Fs {
    name: &'static str,
    title: &'static str,
    work: Work,
    depth: u16,
    /// How many times as fast as the best peer Turnstile is to be.
    lead: Option<f64>,
}

pub fn suite() -> Vec<Box<dyn Experiment>> {
    use Work::{Getattr, Lookup, PacedReads, Transfer};
    let fs = |name, title, work, depth, lead| Box::new(Fs { name, title, work, depth, lead }) as _;
    vec![
        fs("fs-read-1", "Share: 4 KiB read, depth 1", Transfer(Read, SMALL), 1, Some(3.0)),
        fs("fs-read-32", "Share: 4 KiB read, depth 32", Transfer(Read, SMALL), 32, Some(1.5)),
        fs("fs-lookup", "Share: lookup", Lookup, 1, Some(1.5)),
        fs("fs-getattr", "Share: getattr", Getattr, 1, Some(1.5)),
        fs("fs-read-large", "Share: 1 MiB read, depth 4", Transfer(Read, LARGE), 4, Some(1.0)),
        fs("fs-write-large", "Share: 1 MiB write, depth 4", Transfer(Write, LARGE), 4, Some(1.0)),
        fs("fs-read-paced", "Share: 4 KiB read, 1,000 a second", PacedReads, 1, None),
    ]
}

impl Experiment for Fs {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![SPEED, MEDIAN, TAIL, CPU_WITH_SERVER, DOORBELL, KICKS, EXITS]
    }

    fn targets(&self) -> Vec<Target> {
        self.lead.iter().map(|&lead| Target::relative(SPEED, lead, Rival::AnyPeer)).collect()
    }

    fn field(&self) -> Field {
        Field::Share
    }

    /// A remedy is switched off only where it plays a part.
    fn admits(&self, contender: &Contender) -> bool {
        match contender.lacks() {
            None | Some(Remedy::Polling) => true,
            Some(Remedy::LargeRequests | Remedy::HugeGuestPages) => {
                matches!(self.work, Work::Transfer(_, LARGE))
            }
            Some(Remedy::HugeDax | Remedy::EagerDax) => false,
        }
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let base = Load { depth: self.depth, ..load::cached_reads(bench, seed) };
        let (step, load): (fn(Load) -> Step, _) = match self.work {
            Work::Transfer(operation, bytes) => (Step::FileLoad, Load { operation, bytes, ..base }),
            Work::PacedReads => {
                (Step::FileLoad, Load { per_second: 1000, millis: 2 * base.millis, ..base })
            }
            Work::Lookup => (Step::LookupLoad, base),
            Work::Getattr => (Step::GetattrLoad, base),
        };
        let run = bench.image.while_cached(|| {
            if load.operation == Write {
                bench.image.rewrite_hot()?;
            }
            load::in_guest(bench, program, step, load, Setup::default())
        })?;
        ensure!(run.measured.requests != 0, "no request completed");
        let sent = Load { bytes: run.request_bytes, ..load };
        native::check_writes(&bench.image, sent, run.measured.requests)?;

        // Parts count as a share of the request that the load asked for. Their latency is not its.
        let parts = load.bytes / sent.bytes;
        let mut readings = run.readings(bench, CPU_WITH_SERVER, parts);
        readings.retain(|(metric, _)| parts == 1 || ![MEDIAN, TAIL].contains(metric));
        Ok(readings)
    }
}
