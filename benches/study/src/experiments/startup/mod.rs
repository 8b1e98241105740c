//! How soon sandboxes start: alone, many at once, and with work to do.

mod ablation;
mod crowd;
mod report;
mod tasks;

use std::time::Instant;

use anyhow::Result;
use turnstile_harness::program::Program;

use crate::experiment::{Case, Experiment};
use crate::results::Measurement;
use crate::sandbox::Task;
use crate::settings::Settings;
use crate::stack::Stack::*;
use crate::trial::Trial;

const ALONE: [&str; 2] = ["alone", "start to exit, ms"];

pub const EXPERIMENT: Experiment = Experiment {
    name: "startup",
    title: "Start-up: alone, in a crowd, and over a virtual function",
    paper: "van Rijn and Rellermeyer, Middleware 2021, and Liu et al., “FastIOV: Fast Startup of \
            Passthrough Network I/O Virtualization for Secure Containers”, EuroSys 2025",
    method: "Times run from the runtime's exec. In a crowd, the stack vfio has a virtual function, and \
             the others a software network that is made beforehand. Memory is what the host has less \
             while they all idle. The tasks fetch their input by HTTP; inference runs dense layers \
             with the weights and the multiplications of ResNet-50, and smaller sizes scale all down.",
    programs: &[Program::FFMPEG, Program::IP],
    needs_root: true,
    stacks: &[
        Host,
        Runc,
        Gvisor,
        Turnstile,
        FirecrackerLike,
        Vfio,
        Firecracker,
        CloudHypervisor,
        Qemu,
    ],
    make_inputs: tasks::make_inputs,
    cases,
    findings: report::findings,
    charts: report::charts,
    claims: &report::CLAIMS,
    ..Experiment::DEFAULT
};

/// How many virtual functions an emulated host should have for these settings.
pub fn emulated_functions(settings: &Settings) -> u8 {
    if settings.has(EXPERIMENT.name) { settings.size.of(1, 4, 10) } else { 0 }
}

fn cases(settings: &Settings) -> Vec<Case> {
    let rounds = settings.rounds.unwrap_or(settings.size.of(1, 5, 300));
    let mut cases = vec![Case::new(ALONE[0], rounds, start_alone)];
    cases.extend(crowd::cases(settings));
    cases.extend(ablation::cases(settings));
    cases.extend(tasks::cases(settings));
    cases
}

fn start_alone(trial: &mut Trial<'_>) -> Result<Measurement> {
    let ready = trial.launcher.prepare(&Task::new("true"))?;
    let start = Instant::now();
    ready.start(trial.limits)?.finish()?;
    Ok(Measurement::default().with(ALONE[1], start.elapsed().as_secs_f64() * 1e3))
}
