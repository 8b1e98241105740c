//! What a request of fio's costs a Linux guest, in exits and interrupts.

use std::fs;

use anyhow::{Result, anyhow, ensure};
use turnstile_harness::fio::Job;
use turnstile_harness::program::Program;
use turnstile_harness::vmm::{Device, DiskMode};

use super::load::EXITS;
use crate::contender::Group;
use crate::experiment::{Experiment, Need, Trial};
use crate::metric::{Metric, Readings};
use crate::scripted::Scripted;
use crate::target::{Rival, Target};

const INTERRUPTS: Metric = Metric::cost("Interrupts");
const REQUESTS: Metric = Metric::gain("Requests counted");

/// Debian's fio links 80 MiB of libraries, which the guest holds twice while it unpacks them.
const MEMORY_MIB: u64 = 1024;

const IMAGE: &str = "fio.img";
const IMAGE_BYTES: usize = 16 << 20;

/// Starts the lines with the guest's reads and the disk's interrupts so far.
const MARK: &str = "counts ";

pub fn suite() -> Vec<Experiment> {
    let fio = |label, depth| Experiment {
        targets: [EXITS, INTERRUPTS].map(|it| Target::relative(it, 1.0, Rival::AnyPeer)).into(),
        uses_image: false,
        needs: vec![Need::Kernel],
        ..Experiment::new(label, Group::Disk, &[EXITS, INTERRUPTS, REQUESTS], move |trial| {
            measure(trial, depth)
        })
    };
    vec![
        fio(("fio-1", "Linux and fio, depth 1"), 1),
        fio(("fio-32", "Linux and fio, depth 32"), 32),
    ]
}

fn measure(trial: Trial<'_>, depth: u16) -> Result<Readings> {
    let bench = trial.bench;
    let kvm = bench.kvm.as_ref().map_err(|why| anyhow!("exits cannot be counted: {why:#}"))?;
    fs::write(bench.directory().join(IMAGE), vec![1; IMAGE_BYTES])?;
    let script = script(depth, bench.millis);
    let guest = Scripted {
        program: Program::FIO,
        modules: &["virtio_blk"],
        script,
        memory_mib: MEMORY_MIB,
    };
    let mut vm = guest.boot(trial, Device::disk(IMAGE, DiskMode::Cached))?;
    let mut counts = || loop {
        let line = vm.next_line()?;
        if let Some((reads, interrupts)) = line.strip_prefix(MARK).and_then(|it| it.split_once(' '))
        {
            return anyhow::Ok([reads.parse()?, interrupts.parse()?, kvm.exits(vm.pid())?]);
        }
    };
    let before = counts()?;
    let after = counts()?;
    let [reads, interrupts, exits] = [0, 1, 2].map(|at| (after[at] - before[at]) as f64);
    ensure!(reads > 0.0, "fio has read nothing");
    Ok(vec![(EXITS, exits / reads), (INTERRUPTS, interrupts / reads), (REQUESTS, reads)])
}

/// The counts are taken by the shell itself, since a new process costs many exits.
fn script(depth: u16, millis: u64) -> String {
    let job = Job {
        file: "/dev/vda",
        operation: "randread",
        block_kib: 4,
        engine: "libaio",
        depth,
        direct: true,
        millis: Some(3_600_000),
    };
    format!(
        r#"count() {{
            read reads rest </sys/block/vda/stat
            sum=0
            while read line number rest; do
                case $rest in *virtio*) sum=$((sum + number));; esac
            done </proc/interrupts
        }}
        /fio {job} --thread --eta=never &
        until count; [ $reads -gt 2000 ]; do /busybox sleep 1; done
        for _ in before after; do count; echo "{MARK}$reads $sum"; /busybox usleep {millis}000; done
        wait
        "#
    )
}
