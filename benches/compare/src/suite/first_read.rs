//! A guest's first read of a shared file, where every page that it touches is new to it.

use anyhow::{Context, Result};
use turnstile_bare::Step;
use turnstile_bare::pattern::SECTOR_BYTES;
use turnstile_bare::step::Load;

use super::{Experiment, load};
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::roster::{Field, Remedy};
use crate::vm::Setup;
use crate::vmm::MEMORY_MIB;

const BANDWIDTH: Metric = Metric::gain("MiB/s");
const CPU: Metric = Metric::cost("VMM and server CPU µs/MiB");
const EXITS: Metric = Metric::cost("Exits/MiB");

/// Without DAX it all has to fit in the guest.
const TOTAL_MIB: u64 = MEMORY_MIB / 2;
/// What Linux maps at a time.
const PIECE_BYTES: u32 = 2 << 20;

struct FirstRead {
    name: &'static str,
    title: &'static str,
    dax: bool,
    /// Whether the host has the file in its page cache.
    cached: bool,
}

pub fn suite() -> Vec<Box<dyn Experiment>> {
    let read = |name, title, dax, cached| Box::new(FirstRead { name, title, dax, cached }) as _;
    vec![
        read("fs-first-read", "Share: first read, into fresh guest memory", false, true),
        read("fs-dax", "Share: first read through DAX", true, true),
        read("fs-dax-cold", "Share: first read through DAX, from the host's disk", true, false),
    ]
}

impl Experiment for FirstRead {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![BANDWIDTH, CPU, EXITS]
    }

    fn field(&self) -> Field {
        Field::Share
    }

    fn admits(&self, contender: &Contender) -> bool {
        match contender.lacks() {
            None => !self.dax || contender.has_dax(),
            Some(remedy) => self.dax == matches!(remedy, Remedy::HugeDax | Remedy::EagerDax),
        }
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let sectors = (TOTAL_MIB << 20) / u64::from(SECTOR_BYTES);
        let load = Load { bytes: PIECE_BYTES, sectors, ..load::cached_reads(bench, seed) };
        let step = if self.dax { Step::WindowScan } else { Step::Scan };
        let setup = Setup { dax: self.dax, ..Setup::default() };
        let read = || load::in_guest(bench, program, step, load, setup);
        let run = if self.cached {
            bench.image.while_cached(read)
        } else {
            bench.image.while_cold(read)
        }?;

        let mebibytes = TOTAL_MIB as f64;
        let mut readings = vec![(BANDWIDTH, mebibytes * 1e6 / bench.micros(run.measured.cycles))];
        readings.extend(run.cpu.map(|time| (CPU, time.as_secs_f64() * 1e6 / mebibytes)));
        readings.extend(run.exits.map(|exits| (EXITS, exits as f64 / mebibytes)));
        Ok(readings)
    }
}
