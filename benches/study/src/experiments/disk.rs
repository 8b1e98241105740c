//! Direct I/O that reaches the drive.

use std::path::Path;

use anyhow::{Context, Result};
use turnstile_harness::fio::Job;
use turnstile_harness::program::{Program, output_of};
use turnstile_harness::vmm::DiskMode;

use super::fio::{self, BANDWIDTH};
use crate::claim::{Claim, is_less, is_level, is_more};
use crate::experiment::{Case, Experiment, WITH_VFIO};
use crate::results::Measurement;
use crate::sandbox::Task;
use crate::settings::Size;
use crate::stack::Stack::{Gvisor, Host, Qemu, Runc};
use crate::trial::{Trial, number_after};
use crate::work_dir::FILE;

const READ: &str = "read 128 KiB";
/// A drive that is slower than the processor hides what a stack adds.
const DRIVE: &str = "a real drive";
const RANDOM: &str = "randread 4 KiB";

pub const EXPERIMENT: Experiment = Experiment {
    name: "disk",
    title: "Direct I/O, with the host's cache kept out",
    method: "fio uses libaio and O_DIRECT, starts cold, visits no block twice, and ends its writes with \
             a flush. Every VMM that can opens the image with O_DIRECT too. Firecracker and the shares \
             cannot, and gain from the host's read-ahead: the figure for the host's cache shows it.",
    programs: &[Program::FIO, Program::FINCORE],
    measures_storage: true,
    data_mib: |settings| file_mib(settings.size) + 32,
    stacks: WITH_VFIO,
    cases: |settings| {
        let case = |name, operation, block_kib, flags| {
            Case::new(name, settings.rounds_or(10), move |it| {
                measure(it, operation, block_kib, flags)
            })
        };
        vec![
            case(READ, "read", 128, ""),
            case("write 128 KiB", "write", 128, "--end_fsync=1"),
            case(RANDOM, "randread", 4, "--io_size=2%"),
        ]
    },
    claims: &[
        Claim::of_times("A container reads as fast as the host", "In a chart", |run| {
            run.against([&Runc, &Host], [READ, BANDWIDTH], is_level)
        }),
        Claim::of_times("QEMU reads as fast as the host", "In a chart", |run| {
            run.against([&Qemu, &Host], [READ, BANDWIDTH], |it| !is_less(it))
        })
        .needs(DRIVE),
        Claim::of_times("gVisor reaches half of the host's speed at best", "At most 0.5×", |run| {
            run.against([&Gvisor, &Host], [READ, BANDWIDTH], |it| it <= 0.5)
        })
        .needs(DRIVE),
        Claim::of_times("A hypervisor adds to a random read's latency", "In a chart", |run| {
            run.against([&Qemu, &Host], [RANDOM, &fio::latency(50.0)], is_more)
        }),
    ],
    ..Experiment::DEFAULT
};

fn file_mib(size: Size) -> u64 {
    size.of(8, 128, 4096)
}

fn measure(
    trial: &mut Trial<'_>,
    operation: &str,
    block_kib: u32,
    flags: &str,
) -> Result<Measurement> {
    let work_dir = trial.work_dir();
    let mib = file_mib(trial.size());
    work_dir.provide_cold_file(mib).context("cannot provide the file")?;
    let job = Job {
        file: fio::FILE,
        operation,
        block_kib,
        engine: "libaio",
        depth: 1,
        direct: true,
        millis: None,
    };
    let script = fio::script(&job, mib, flags);
    let (output, seen) =
        trial.watch(&Task { data: Some(DiskMode::Direct), ..Task::new(script) })?;
    let (io, _) = fio::parse(&output)?;
    let cached = cached_bytes(&work_dir.image())? + cached_bytes(&work_dir.data().join(FILE))?;
    let mut measurement = fio::measurement(&io)?;
    seen.add_to(&mut measurement);
    Ok(measurement.with("left in the host's cache, % of the I/O", 100.0 * cached / io.bytes as f64))
}

fn cached_bytes(path: &Path) -> Result<f64> {
    let mut fincore = Program::FINCORE.command()?;
    number_after(&output_of(fincore.args(["--bytes", "--output", "RES"]).arg(path))?, "RES")
}
