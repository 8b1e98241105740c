//! Measures Turnstile beside other VMMs. `docs/benchmarks.md` describes the method.

mod bench;
mod clock;
mod contender;
mod contenders;
mod emulated;
mod exchange;
mod experiment;
mod guest;
mod guest_files;
mod image;
mod instance;
mod kvm_statistics;
mod linux;
mod marks;
mod meter;
mod metric;
mod options;
mod profile;
mod report;
mod rounds;
mod scheduling;
mod server;
mod session;
mod suite;
mod target;
mod task;
mod tree;
mod vm;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use itertools::Itertools;

use crate::bench::Bench;
use crate::contenders::Contenders;
use crate::experiment::Experiment;
use crate::linux::Linux;
use crate::options::{Options, choose};

fn main() -> ExitCode {
    turnstile_emulator::serve_if_inside();
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("turnstile-compare: {error:#}");
        ExitCode::from(2)
    })
}

fn run(mut options: Options) -> Result<ExitCode> {
    if options.list {
        list(&options);
        return Ok(ExitCode::SUCCESS);
    }
    if options.agent {
        let Err(error) = guest::agent::serve();
        return Err(error);
    }
    if options.guest {
        let experiments = choose(suite::all(options.clock()), |it| it.name, &options.loads)?;
        let tasks: Vec<_> = experiments.iter().filter_map(Experiment::task).collect();
        return Ok(guest::run(&tasks, &options));
    }
    if let Some(kernel) = &mut options.kernel {
        // VMMs run in another directory, and the modules lie beside the real file.
        *kernel =
            kernel.canonicalize().with_context(|| format!("no kernel {}", kernel.display()))?;
    }
    let experiments = suite::select(&options)?;
    let contenders = Contenders::select(&options, &experiments)?;
    let directory = match &options.staged {
        Some(staged) => emulated::enter(staged, &contenders)?,
        None => bench::make_directory(&options)?,
    };
    let linux = Linux::find(&options)?;
    if let Some(linux) = &linux
        && options.staged.is_none()
    {
        guest_files::make(linux, &experiments, options.files, directory.path())?;
        if options.instruction_clock {
            return emulated::run(directory.path(), linux, &contenders);
        }
    }
    let bench = Bench::new(&options, directory, linux, experiments.iter().any(|it| it.uses_image))?;
    compare(&bench, &experiments, &contenders, &options)
}

fn list(options: &Options) {
    println!("Loads:");
    for load in suite::all(options.clock()) {
        println!("  {:<22}{}", load.name, load.title);
    }
    let names = contenders::all().iter().map(|it| it.name).unique().join("\n  ");
    println!("Contenders:\n  {names}");
}

fn compare(
    bench: &Bench,
    experiments: &[Experiment],
    contenders: &Contenders,
    options: &Options,
) -> Result<ExitCode> {
    println!("{}", report::preamble(bench, contenders, options)?);
    let mut verdicts = Vec::new();
    let mut failed = false;
    for batch in experiments.chunk_by(Experiment::shares_a_boot_with) {
        let tables = rounds::measure(batch, bench, &contenders.present, options)?;
        for (experiment, rows) in batch.iter().zip(tables) {
            if !rows.is_empty() {
                println!("{}", report::section(experiment, &rows));
            }
            verdicts.extend(report::verdicts(experiment, &rows));
            failed |= rows.iter().any(|row| row.failure.is_some());
        }
    }
    if !verdicts.is_empty() {
        print!("{}", report::targets(verdicts));
    }
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
