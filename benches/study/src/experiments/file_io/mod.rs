//! File I/O, after Lee et al.

mod charts;
mod claims;
mod figures;
mod findings;

use anyhow::{Context, Result};
use turnstile_harness::fio::Job;
use turnstile_harness::program::Program;
use turnstile_harness::vmm::DiskMode;

use super::fio;
use crate::experiment::{Case, Experiment};
use crate::probe::perf::{self, Perf};
use crate::probe::rules;
use crate::results::{Measurement, Skip};
use crate::sandbox::Task;
use crate::settings::Settings;
use crate::settings::file_io::{Cell, MIN_JUDGED_MIB, Mode, Profile, Side};
use crate::stack::Stack::{self, *};
use crate::trial::{START, STOP, Trial};

/// The paper's guests had no limit on their memory, so the file never made them throttle a writer.
const ALLOW_DIRTY_PAGES: &str = "sysctl -qw vm.dirty_ratio=90 vm.dirty_background_ratio=80";

pub const EXPERIMENT: Experiment = Experiment {
    name: "file-io",
    title: "File I/O in secure container runtimes",
    paper: "Lee, Kim, Kwon, Park and Hong, “Impact of Secure Container Runtimes on File I/O \
            Performance in Edge Computing”, Applied Sciences 13(24), 2023",
    method: "fio works on one file, each time in a fresh sandbox. Caches are cold when fio starts. As in \
             the paper, it then goes through the file again until its time is up. CPU use, exits and \
             system calls are the whole host's, while fio does its I/O. Claims go by means over the \
             block sizes.",
    programs: &[Program::FIO],
    measures_storage: true,
    data_mib: |settings| settings.file_io.file_mib + 32,
    too_small,
    stacks: &[
        Host,
        Runc,
        Gvisor,
        FirecrackerLike,
        KataLike,
        Blk,
        BlkSmallPages,
        Fs,
        FsDax,
        Pmem,
        Vfio,
        Firecracker,
        CloudHypervisor,
        Qemu,
    ],
    cases,
    findings: findings::all,
    charts: charts::all,
    claims: &claims::ALL,
    ..Experiment::DEFAULT
};

fn too_small(settings: &Settings) -> Option<String> {
    let mib = settings.file_io.file_mib;
    if mib >= MIN_JUDGED_MIB {
        return None;
    }
    Some(format!("It takes a file of {MIN_JUDGED_MIB} MiB, and has one of {mib} MiB."))
}

fn cases(settings: &Settings) -> Vec<Case> {
    let own = &settings.file_io;
    let rounds = settings.rounds_or(3);
    let mut cases = Vec::new();
    for cell in own.cells() {
        let case = Case::new(cell, rounds, move |it| measure(it, cell));
        cases.push(if cell.mode == Mode::SmallGuest { case.only(Stack::is_vm) } else { case });
    }
    for cell in own.profiled_cells() {
        if own.profile != Profile::None {
            cases.push(Case::new(cell.profile(Side::Host), rounds, move |it| {
                profile_host(it, cell)
            }));
        }
        if own.profile == Profile::Both {
            let case =
                Case::new(cell.profile(Side::Guest), rounds, move |it| profile_guest(it, cell));
            cases.push(case.only(Stack::is_turnstile));
        }
    }
    cases
}

fn measure(trial: &mut Trial<'_>, cell: Cell) -> Result<Measurement> {
    let (output, seen) = trial.watch(&prepare(trial, cell)?)?;
    figures::of_io(&fio::parse(&output)?.0, &seen, file_mib(trial))
}

fn profile_host(trial: &mut Trial<'_>, cell: Cell) -> Result<Measurement> {
    let perf = find_perf(trial)?;
    let mut sandbox = trial.start(&prepare(trial, cell)?)?;
    sandbox.wait_for(START)?;
    let samples = perf.record(trial.work_dir().dir(), trial.limits, || {
        sandbox.send("");
        sandbox.wait_for(STOP).map(drop)
    })?;
    sandbox.send("");
    let (io, _) = fio::parse(&sandbox.finish()?)?;
    Ok(figures::of_profile(&io, &rules::classify(&samples)?, file_mib(trial)))
}

fn profile_guest(trial: &mut Trial<'_>, cell: Cell) -> Result<Measurement> {
    let task = prepare(trial, cell)?;
    let script = find_perf(trial)?.in_guest(&task.script);
    let mut sandbox =
        trial.start(&Task { script, flags: &["--share", "host=/,ro,at=/host"], ..task })?;
    for (mark, line) in [(START, perf::ENABLE_IN_GUEST), (STOP, perf::STOP_IN_GUEST)] {
        sandbox.wait_for(mark)?;
        sandbox.send(line);
    }
    let output = sandbox.finish()?;
    let (io, samples) = fio::parse(&output)?;
    Ok(figures::of_profile(&io, &rules::classify(samples)?, file_mib(trial)))
}

/// Makes the task of a cell, and leaves the file cold.
fn prepare(trial: &Trial<'_>, cell: Cell) -> Result<Task<'static>> {
    let settings = &trial.work_dir().settings.file_io;
    trial.work_dir().provide_cold_file(settings.file_mib).context("cannot provide the file")?;
    let job = Job {
        file: fio::FILE,
        operation: &cell.operation.to_string(),
        block_kib: cell.block_kib,
        engine: "psync",
        depth: 1,
        direct: cell.mode == Mode::Direct,
        millis: Some(settings.duration().as_millis().try_into()?),
    };
    // fio would otherwise drop the sandbox's cache each time that it has been through the file.
    let mut script = fio::script(&job, settings.file_mib, "--invalidate=0");
    if trial.stack().is_vm() && cell.mode == Mode::Buffered {
        script = format!("{ALLOW_DIRTY_PAGES}; {script}");
    }
    let memory_mib = settings.guest_mib(cell.mode);
    Ok(Task { memory_mib, data: Some(DiskMode::Cached), ..Task::new(script) })
}

fn find_perf(trial: &Trial<'_>) -> Result<Perf> {
    trial.probes.perf.clone().context(Skip("perf is missing".into()))
}

fn file_mib(trial: &Trial<'_>) -> f64 {
    trial.work_dir().settings.file_io.file_mib as f64
}
