//! Random reads that reach the host's storage.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use turnstile_bare::Step;
use turnstile_bare::pattern::SECTOR_BYTES;
use turnstile_bare::step::Load;

use super::Experiment;
use super::load::{self, CPU, KICKS, MEDIAN, SPEED, TAIL};
use crate::bench::Bench;
use crate::contender::Contender;
use crate::image::BESIDE;
use crate::metric::{Metric, Readings};
use crate::target::{LEVEL, Rival, Target};
use crate::vm::Setup;
use crate::vmm::DiskMode::{self, Direct, Plain};

struct Storage {
    name: &'static str,
    title: &'static str,
    mode: DiskMode,
    depth: u16,
}

pub fn suite() -> Vec<Box<dyn Experiment>> {
    let storage = |name, title, mode, depth| Box::new(Storage { name, title, mode, depth }) as _;
    vec![
        storage("direct-1", "4 KiB direct read, depth 1", Direct, 1),
        storage("direct-32", "4 KiB direct read, depth 32", Direct, 32),
        storage("cold-1", "4 KiB cold read, depth 1", Plain, 1),
        storage("cold-32", "4 KiB cold read, depth 32", Plain, 32),
    ]
}

impl Experiment for Storage {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![SPEED, MEDIAN, TAIL, CPU, KICKS]
    }

    fn targets(&self) -> Vec<Target> {
        let near_fio = (self.depth > 1).then_some(Target::relative(SPEED, 0.9, Rival::Host));
        [Target::relative(SPEED, LEVEL, Rival::AnyPeer)].into_iter().chain(near_fio).collect()
    }

    fn admits(&self, contender: &Contender) -> bool {
        contender.offers(self.mode)
    }

    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings> {
        let sectors = BESIDE.end / u64::from(SECTOR_BYTES);
        let load = Load { depth: self.depth, sectors, ..load::cached_reads(bench, seed) };
        bench.image.while_cold(|| {
            let Some(program) = &contender.program else { return self.run_fio(bench, load) };
            let setup = Setup { disk: self.mode, ..Setup::default() };
            Ok(load::in_guest(bench, program, Step::Load, load, setup)?.readings(bench, CPU, 1))
        })
    }
}

impl Storage {
    /// Like the guest, it may draw a block twice, and gives the kernel no hint.
    fn run_fio(&self, bench: &Bench, load: Load) -> Result<Readings> {
        let flags = format!(
            "--name=host --rw=randread --ioengine=io_uring --norandommap --fadvise_hint=0 \
             --readonly --time_based --output-format=json --bs={} --iodepth={} --direct={} \
             --runtime={}ms --randseed={}",
            load.bytes,
            load.depth,
            u8::from(self.mode == Direct),
            load.warm_up_millis + load.millis,
            load.seed,
        );
        let mut fio = Command::new("fio");
        fio.args(flags.split_whitespace()).arg("--filename").arg(&bench.image.path);
        let output = fio.output().context("cannot run fio")?;
        ensure!(output.status.success(), "fio: {}", String::from_utf8_lossy(&output.stderr).trim());
        let report: Value = serde_json::from_slice(&output.stdout)?;
        let speed = report["jobs"][0]["read"]["iops"].as_f64().context("fio gives no speed")?;
        Ok(vec![(SPEED, speed)])
    }
}
