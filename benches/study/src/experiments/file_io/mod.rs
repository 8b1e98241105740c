//! File I/O, after Lee et al.

mod cell;
mod charts;
mod claims;
mod figures;
mod findings;

use anyhow::{Context, Result};
use cell::{Cell, Side};
pub use cell::{Mode, Operation, Profile, Settings};

use super::{Case, Experiment, fio};
use crate::probe::perf::{self, Perf};
use crate::probe::rules;
use crate::program::Program;
use crate::results::Measurement;
use crate::settings::name;
use crate::stack::Stack::{self, *};
use crate::stack::{Data, Task};
use crate::trial::{START, STOP, Skip, Trial};

/// The paper's guests had no limit on their memory, so the file never made them throttle a writer.
const ALLOW_DIRTY_PAGES: &str = "sysctl -qw vm.dirty_ratio=90 vm.dirty_background_ratio=80";

pub const EXPERIMENT: Experiment = Experiment {
    name: "file-io",
    title: "File I/O in secure container runtimes",
    paper: "Lee, Kim, Kwon, Park and Hong, “Impact of Secure Container Runtimes on File I/O \
            Performance in Edge Computing”, Applied Sciences 13(24), 2023",
    method: "fio works on one file, each time in a fresh sandbox with cold caches. CPU use, exits and \
             system calls are the whole host's, while fio does its I/O. Claims go by means over the \
             block sizes.",
    programs: &[Program::FIO],
    measures_storage: true,
    stacks: &[
        Host,
        Runc,
        Gvisor,
        FirecrackerLike,
        KataLike,
        Blk,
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
    ..Experiment::USUAL
};

fn cases(settings: &crate::settings::Settings) -> Vec<Case> {
    let (own, mut cases) = (&settings.file_io, Vec::new());
    for cell in own.cells() {
        let case = Case::new(cell.to_string(), settings.rounds_or(3), move |it| measure(it, cell));
        cases.push(if cell.mode == Mode::SmallGuest {
            case.only(Stack::has_sized_guest)
        } else {
            case
        });
    }
    for cell in own.profiled_cells() {
        let host = Case::new(cell.profile(Side::Host), 1, move |it| profile_host(it, cell));
        let guest = Case::new(cell.profile(Side::Guest), 1, move |it| profile_guest(it, cell));
        cases.extend((own.profile != Profile::None).then_some(host));
        cases.extend((own.profile == Profile::Both).then_some(guest.only(Stack::is_turnstile)));
    }
    cases
}

fn measure(trial: &mut Trial<'_>, cell: Cell) -> Result<Measurement> {
    let (output, seen) = trial.watch(&prepare(trial, cell)?)?;
    Ok(figures::of_io(&fio::parse(&output)?.0, &seen, file_mib(trial)))
}

fn profile_host(trial: &mut Trial<'_>, cell: Cell) -> Result<Measurement> {
    let (perf, mut sandbox) = (find_perf(trial)?, trial.start(&prepare(trial, cell)?)?);
    sandbox.wait_for(START)?;
    let recording = perf.record(trial.workshop().dir(), trial.patience(), trial.stop)?;
    sandbox.send("");
    sandbox.wait_for(STOP)?;
    let samples = recording.stop()?;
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

/// Also leaves the file cold.
fn prepare(trial: &Trial<'_>, cell: Cell) -> Result<Task<'static>> {
    let settings = &trial.workshop().settings.file_io;
    trial.workshop().provide_cold_file(settings.file_mib).context("cannot provide the file")?;
    // It would otherwise drop the sandbox's cache each time that it has been through the file.
    let flags = format!(
        "--rw={} --bs={}k --direct={} --ioengine=psync --invalidate=0 --time_based --runtime={}",
        name(&cell.operation),
        cell.block_kib,
        u8::from(cell.mode == Mode::Direct),
        settings.seconds
    );
    let mut script = fio::script(&flags, settings.file_mib);
    if trial.stack().has_sized_guest() && cell.mode == Mode::Buffered {
        script = format!("{ALLOW_DIRTY_PAGES}; {script}");
    }
    let memory_mib = settings.guest_mib(cell.mode);
    Ok(Task { memory_mib, data: Some(Data::Cached), ..Task::new(script) })
}

fn find_perf(trial: &Trial<'_>) -> Result<Perf> {
    trial.probes.perf.clone().context(Skip("perf is missing".into()))
}

fn file_mib(trial: &Trial<'_>) -> f64 {
    trial.workshop().settings.file_io.file_mib as f64
}
