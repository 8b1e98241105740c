//! What a request of fio's costs a Linux guest, in exits and interrupts.

use std::fs;

use anyhow::{Context, Result, anyhow, ensure};

use super::Experiment;
use super::load::EXITS;
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::options::Options;
use crate::scripted::Scripted;
use crate::target::{Rival, Target};
use crate::vmm::{Device, DiskMode};

const INTERRUPTS: Metric = Metric::cost("Interrupts");
const REQUESTS: Metric = Metric::gain("Requests counted");

/// Debian's fio links 80 MiB of libraries, which the guest holds twice while it unpacks them.
const MEMORY_MIB: u64 = 1024;

const IMAGE: &str = "fio.img";
const IMAGE_BYTES: usize = 16 << 20;

/// Starts the lines with the guest's reads and the disk's interrupts so far.
const MARK: &str = "counts ";

struct Fio {
    name: &'static str,
    title: &'static str,
    depth: u16,
}

pub fn suite() -> Vec<Box<dyn Experiment>> {
    vec![
        Box::new(Fio { name: "fio-1", title: "Linux and fio, depth 1", depth: 1 }),
        Box::new(Fio { name: "fio-32", title: "Linux and fio, depth 32", depth: 32 }),
    ]
}

impl Experiment for Fio {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![EXITS, INTERRUPTS, REQUESTS]
    }

    fn targets(&self) -> Vec<Target> {
        [EXITS, INTERRUPTS].map(|metric| Target::relative(metric, 1.0, Rival::AnyPeer)).into()
    }

    fn uses_image(&self) -> bool {
        false
    }

    fn missing_flag(&self, options: &Options) -> Option<&'static str> {
        options.kernel.is_none().then_some("--kernel")
    }

    fn trial(&self, bench: &Bench, contender: &Contender, _: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a VM")?;
        let kvm = bench.kvm.as_ref().map_err(|why| anyhow!("exits cannot be counted: {why:#}"))?;
        fs::write(bench.directory().join(IMAGE), vec![1; IMAGE_BYTES])?;
        let script = self.script(bench.millis);
        let guest =
            Scripted { program: "fio", modules: &["virtio_blk"], script, memory_mib: MEMORY_MIB };
        let mut vm =
            guest.boot(bench, program, Device::Disk { image: IMAGE, mode: DiskMode::Plain })?;
        let mut counts = || loop {
            if let Some((reads, interrupts)) =
                vm.next_line()?.strip_prefix(MARK).and_then(|it| it.split_once(' '))
            {
                return anyhow::Ok([reads.parse()?, interrupts.parse()?, kvm.exits(vm.pid())?]);
            }
        };
        let (before, after) = (counts()?, counts()?);
        let [reads, interrupts, exits] = [0, 1, 2].map(|at| (after[at] - before[at]) as f64);
        ensure!(reads > 0.0, "fio has read nothing");
        Ok(vec![(EXITS, exits / reads), (INTERRUPTS, interrupts / reads), (REQUESTS, reads)])
    }
}

impl Fio {
    /// The counts are taken by the shell itself, since a new process costs many exits.
    fn script(&self, millis: u64) -> String {
        format!(
            r#"count() {{
                read reads rest </sys/block/vda/stat
                sum=0
                while read line number rest; do
                    case $rest in *virtio*) sum=$((sum + number));; esac
                done </proc/interrupts
            }}
            /fio --name=load --filename=/dev/vda --direct=1 --ioengine=libaio --rw=randread --bs=4k \
                --iodepth={} --time_based --runtime=1h --thread --eta=never &
            until count; [ $reads -gt 2000 ]; do /busybox sleep 1; done
            for _ in before after; do count; echo "{MARK}$reads $sum"; /busybox usleep {millis}000; done
            wait
            "#,
            self.depth
        )
    }
}
