//! Direct I/O that reaches the drive.

use std::path::Path;

use anyhow::{Context, Result};

use super::claim::{Claim, is_less, is_level, is_more};
use super::fio::{self, BANDWIDTH};
use super::{Case, Experiment};
use crate::program::{Program, output_of};
use crate::results::Measurement;
use crate::stack::Stack::{Gvisor, Host, Qemu, Runc};
use crate::stack::{Data, Task};
use crate::trial::{Trial, number_after};
use crate::workshop::FILE;

const READ: &str = "read 128 KiB";
const RANDOM: &str = "randread 4 KiB";

pub const EXPERIMENT: Experiment = Experiment {
    name: "disk",
    title: "Direct I/O, with the host's cache kept out",
    method: "fio uses libaio and O_DIRECT, starts cold, visits no block twice, and ends its writes with \
             a flush. Every VMM that can opens the image with O_DIRECT too. Firecracker and the shares \
             cannot, and gain from the host's read-ahead: the figure for the host's cache shows it.",
    programs: &[Program::FIO, Program::FINCORE],
    measures_storage: true,
    cases: |settings| {
        let case =
            |(name, flags)| Case::new(name, settings.rounds_or(10), move |it| measure(it, flags));
        [
            (READ, "--rw=read --bs=128k"),
            ("write 128 KiB", "--rw=write --bs=128k --end_fsync=1"),
            (RANDOM, "--rw=randread --bs=4k --io_size=2%"),
        ]
        .map(case)
        .into()
    },
    claims: &[
        Claim::of_times("A container reads as fast as the host", "In a chart", |run| {
            run.against([&Runc, &Host], [READ, BANDWIDTH], is_level)
        }),
        Claim::of_times("So does QEMU", "In a chart", |run| {
            run.against([&Qemu, &Host], [READ, BANDWIDTH], |it| !is_less(it))
        }),
        Claim::of_times("gVisor reaches half of that at best", "At most 0.5×", |run| {
            run.against([&Gvisor, &Host], [READ, BANDWIDTH], |it| it <= 0.5)
        }),
        Claim::of_times("A hypervisor adds to a random read's latency", "In a chart", |run| {
            run.against([&Qemu, &Host], [RANDOM, &fio::latency("50")], is_more)
        }),
    ],
    ..Experiment::USUAL
};

fn measure(trial: &mut Trial<'_>, flags: &str) -> Result<Measurement> {
    let (workshop, mib) = (trial.workshop(), trial.size().of(8, 128, 4096));
    workshop.provide_cold_file(mib).context("cannot provide the file")?;
    let script = fio::script(&format!("{flags} --ioengine=libaio --direct=1"), mib);
    let (output, seen) = trial.watch(&Task { data: Some(Data::Direct), ..Task::new(script) })?;
    let (io, _) = fio::parse(&output)?;
    let cached = cached_bytes(&workshop.image())? + cached_bytes(&workshop.data().join(FILE))?;
    let mut measurement = io.measurement();
    seen.add_to(&mut measurement);
    Ok(measurement.with("left in the host's cache, % of the I/O", 100.0 * cached / io.bytes as f64))
}

fn cached_bytes(path: &Path) -> Result<f64> {
    let mut fincore = Program::FINCORE.command()?;
    number_after(&output_of(fincore.args(["--bytes", "--output", "RES"]).arg(path))?, "RES")
}
