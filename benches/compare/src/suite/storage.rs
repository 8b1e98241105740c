//! Random reads that reach the host's storage.

use anyhow::Result;
use turnstile_bare::Step;
use turnstile_bare::pattern::SECTOR_BYTES;
use turnstile_bare::step::Load;
use turnstile_harness::fio::{Job, Report};
use turnstile_harness::program::{Program, output_of};
use turnstile_harness::vmm::DiskMode::{self, Cached, Direct};

use super::load::{self, CPU, KICKS, MEDIAN, SPEED, TAIL};
use crate::bench::{Bench, IMAGE};
use crate::contender::Group;
use crate::experiment::{Experiment, Label, Trial};
use crate::image::BESIDE;
use crate::metric::Readings;
use crate::target::{Rival, Target};
use crate::vm::Setup;

pub fn suite() -> Vec<Experiment> {
    vec![
        experiment(("direct-1", "4 KiB direct read, depth 1"), Direct, 1),
        experiment(("direct-32", "4 KiB direct read, depth 32"), Direct, 32),
        experiment(("cold-1", "4 KiB cold read, depth 1"), Cached, 1),
        experiment(("cold-32", "4 KiB cold read, depth 32"), Cached, 32),
    ]
}

fn experiment(label: Label, mode: DiskMode, depth: u16) -> Experiment {
    let mut targets = vec![Target::relative(SPEED, 1.0, Rival::AnyPeer)];
    if depth > 1 {
        targets.push(Target::relative(SPEED, 0.9, Rival::Host));
    }
    Experiment {
        targets,
        admits: Box::new(move |contender| contender.offers(mode)),
        ..Experiment::new(label, Group::Disk, &[SPEED, MEDIAN, TAIL, CPU, KICKS], move |trial| {
            trial.bench.image.while_cold(|| measure(trial, mode, depth))
        })
    }
}

fn measure(trial: Trial<'_>, disk: DiskMode, depth: u16) -> Result<Readings> {
    let sectors = BESIDE.end / u64::from(SECTOR_BYTES);
    let load = Load { depth, sectors, ..load::cached_reads(trial) };
    if trial.contender.is_host() {
        return run_fio(trial.bench, load, disk);
    }
    let run = load::in_guest(trial, Step::Load, load, Setup { disk, ..Setup::default() })?;
    Ok(run.readings(trial.bench, CPU, 1))
}

fn run_fio(bench: &Bench, load: Load, mode: DiskMode) -> Result<Readings> {
    let job = Job {
        file: IMAGE,
        operation: "randread",
        block_kib: load.bytes >> 10,
        engine: "io_uring",
        depth: load.depth,
        direct: mode == Direct,
        millis: Some(load.warm_up_millis + load.millis),
    };
    // Like the guest, fio may draw a block twice, and gives the kernel no hint.
    let flags = format!("{job} --norandommap --fadvise_hint=0 --readonly --randseed={}", load.seed);
    let mut fio = Program::FIO.command()?;
    let report =
        Report::parse(&output_of(fio.args(flags.split(' ')).current_dir(bench.directory()))?)?;
    Ok(vec![(SPEED, report.per_second(report.requests))])
}
