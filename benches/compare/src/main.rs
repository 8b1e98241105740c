//! Measures Turnstile beside other VMMs. `docs/benchmarks.md` describes the method.

mod bench;
mod boot_trace;
mod contender;
mod contenders;
mod experiment;
mod image;
mod kvm_statistics;
mod linux;
mod metric;
mod options;
mod report;
mod rounds;
mod scripted;
mod server;
mod suite;
mod target;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use itertools::Itertools;

use crate::bench::Bench;
use crate::contenders::Contenders;
use crate::options::Options;

fn main() -> ExitCode {
    compare(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("turnstile-compare: {error:#}");
        ExitCode::from(2)
    })
}

fn compare(options: &Options) -> Result<ExitCode> {
    if options.list {
        println!("Loads:");
        for load in suite::all() {
            println!("  {:<18}{}", load.name, load.title);
        }
        let names = contenders::all().iter().map(|it| it.name).unique().join("\n  ");
        println!("Contenders:\n  {names}");
        return Ok(ExitCode::SUCCESS);
    }
    let experiments = suite::select(options)?;
    let groups: Vec<_> = experiments.iter().map(|it| it.group).collect();
    let contenders = Contenders::select(options, &groups)?;
    let bench = Bench::new(options, experiments.iter().any(|it| it.uses_image))?;
    println!("{}", report::preamble(&bench, &contenders, options)?);

    let mut verdicts = Vec::new();
    let mut failed = false;
    for experiment in &experiments {
        let rows = rounds::measure(experiment, &bench, &contenders.present, options)?;
        if !rows.is_empty() {
            println!("{}", report::section(experiment, &rows));
        }
        verdicts.extend(report::verdicts(experiment, &rows));
        failed |= rows.iter().any(|row| row.failure.is_some());
    }
    if !verdicts.is_empty() {
        print!("{}", report::targets(verdicts));
    }
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
