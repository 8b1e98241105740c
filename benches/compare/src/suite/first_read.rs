//! A guest's first read of a shared file, where every page that it touches is new to it.

use anyhow::Result;
use turnstile_bare::Step;
use turnstile_bare::pattern::SECTOR_BYTES;
use turnstile_bare::step::Load;

use super::load::{self, BANDWIDTH, EXITS_PER_MIB};
use crate::contender::{Group, Remedy};
use crate::experiment::{Experiment, Trial};
use crate::metric::{Metric, Readings};
use crate::vm::{MEMORY_MIB, Setup};

const CPU: Metric = Metric::cost("VMM and server CPU µs/MiB");

/// What is read without DAX has to fit in the guest.
const TOTAL_MIB: u64 = MEMORY_MIB / 2;
/// What Linux maps at a time.
const PIECE_BYTES: u32 = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Requests,
    Dax,
    /// DAX, with the file out of the host's page cache.
    ColdDax,
}

pub fn suite() -> Vec<Experiment> {
    let read = |label, source| Experiment {
        admits: Box::new(move |contender| match contender.missing_remedy() {
            None => source == Source::Requests || contender.has_dax(),
            Some(Remedy::HugeDax | Remedy::EagerDax) => source != Source::Requests,
            Some(_) => source == Source::Requests,
        }),
        ..Experiment::new(label, Group::Share, &[BANDWIDTH, CPU, EXITS_PER_MIB], move |trial| {
            measure(trial, source)
        })
    };
    vec![
        read(("fs-first-read", "Share: first read, into fresh guest memory"), Source::Requests),
        read(("fs-dax", "Share: first read through DAX"), Source::Dax),
        read(
            ("fs-dax-cold", "Share: first read through DAX, from the host's disk"),
            Source::ColdDax,
        ),
    ]
}

fn measure(trial: Trial<'_>, source: Source) -> Result<Readings> {
    let sectors = (TOTAL_MIB << 20) / u64::from(SECTOR_BYTES);
    let load = Load { bytes: PIECE_BYTES, sectors, ..load::cached_reads(trial) };
    let dax = source != Source::Requests;
    let step = if dax { Step::WindowScan } else { Step::Scan };
    let read = || load::in_guest(trial, step, load, Setup { dax, ..Setup::default() });
    let image = &trial.bench.image;
    let run =
        if source == Source::ColdDax { image.while_cold(read) } else { image.while_cached(read) }?;

    let mut readings = run.costs(CPU, EXITS_PER_MIB, TOTAL_MIB as f64);
    readings.push((BANDWIDTH, trial.bench.per_second(TOTAL_MIB as f64, run.measured.cycles)));
    Ok(readings)
}
