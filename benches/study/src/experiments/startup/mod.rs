//! How soon sandboxes start: alone, many at once, and with work to do.

mod ablation;
mod crowd;
mod report;
mod tasks;

use std::time::Instant;

use anyhow::Result;
use turnstile_harness::program::Program;

use crate::experiment::{Case, Experiment, WITH_VFIO};
use crate::results::Measurement;
use crate::sandbox::Task;
use crate::settings::Settings;
use crate::trial::Trial;

const ALONE: [&str; 2] = ["alone", "start to exit, ms"];

pub const EXPERIMENT: Experiment = Experiment {
    name: "startup",
    title: "Start-up: alone, in a crowd, and over a virtual function",
    paper: "van Rijn and Rellermeyer, Middleware 2021, and Liu et al., “FastIOV: Fast Startup of \
            Passthrough Network I/O Virtualization for Secure Containers”, EuroSys 2025",
    method: "Times run from the runtime's exec. In a crowd, the stack vfio has a virtual function, and \
             the others a software network that is made beforehand. Memory is what the host cannot \
             reclaim while they all idle. The tasks fetch their input by HTTP; inference runs dense layers \
             with the weights and the multiplications of ResNet-50, and smaller sizes scale all down.",
    programs: &[Program::FFMPEG, Program::IP],
    needs_root: true,
    stacks: WITH_VFIO,
    make_inputs: tasks::make_inputs,
    cases,
    findings: report::findings,
    charts: report::charts,
    claims: &report::CLAIMS,
    ..Experiment::DEFAULT
};

/// The most virtual functions that an emulated host gets unless `--crowd` asks for more.
const DEFAULT_EMULATED_FUNCTIONS: u16 = 16;

/// How many virtual functions an emulated host should have, and the MiB that their VMs pin.
pub fn emulated_functions(settings: &Settings) -> (u8, u64) {
    let mut crowd = crowd::largest(settings);
    if !settings.has(EXPERIMENT.name) {
        crowd.count = 1;
    } else if settings.crowds.is_empty() {
        crowd.count = crowd.count.min(DEFAULT_EMULATED_FUNCTIONS);
    }
    (crowd.count.try_into().unwrap_or(u8::MAX), crowd.needed_mib(true))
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
    let ready = trial.prepare(&Task::new("true"))?;
    let start = Instant::now();
    ready.start(trial.limits)?.finish()?;
    Ok(Measurement::default().with(ALONE[1], start.elapsed().as_secs_f64() * 1e3))
}
