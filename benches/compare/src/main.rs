//! Measures Turnstile beside other VMMs. `docs/benchmarks.md` describes the method.

mod bench;
mod contender;
mod host;
mod image;
mod linux;
mod metric;
mod options;
mod probe;
mod report;
mod results;
mod roster;
mod rounds;
mod scripted;
mod server;
mod suite;
mod target;
mod vm;
mod vmm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::bench::Bench;
use crate::contender::Lineup;
use crate::options::Options;

fn main() -> ExitCode {
    compare(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("turnstile-compare: {error:#}");
        ExitCode::from(2)
    })
}

fn compare(options: &Options) -> Result<ExitCode> {
    if options.list {
        println!("{}", options::names());
        return Ok(ExitCode::SUCCESS);
    }
    let experiments = suite::select(options)?;
    let lineup = Lineup::select(options, &experiments)?;
    let bench = Bench::new(options, &experiments)?;
    println!("{}", report::preamble(&bench, &lineup, options));

    let mut verdicts = Vec::new();
    let mut failed = false;
    for experiment in &experiments {
        let results = rounds::measure(experiment.as_ref(), &bench, &lineup.present, options)?;
        if !results.rows.is_empty() {
            println!("{}", report::section(experiment.as_ref(), &results));
        }
        verdicts.extend(
            experiment.targets().iter().map(|target| (experiment.title(), target.judge(&results))),
        );
        failed |= results.rows.iter().any(|row| row.failure.is_some());
    }
    print!("{}", report::targets(&verdicts));
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
