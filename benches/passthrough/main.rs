//! Starts many VMs at once, and times what passthrough adds. `--help` lists the rows.

mod options;
mod report;
mod results;

use std::fs::{self, File};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, path};

use anyhow::Result;
use clap::Parser;
use options::Options;
use results::Results;
use turnstile_emulator::{Host, has_instruction_clock, is_emulated_host};
use turnstile_harness::host::free_bytes;
use turnstile_harness::rounds::in_turn;
use turnstile_study::passthrough::{Bench, MEMORY_MIB, keep_files_inside};

/// What an emulated host needs for each VMM's own memory and page tables.
const OVERHEAD_MIB: u64 = 32;
const PAGE_CACHE_MIB: u64 = 1024;
/// What the kernel must be left with.
const RESERVE_MIB: u64 = 256;

fn main() -> ExitCode {
    turnstile_emulator::serve_if_inside();
    let options = Options::parse();
    let is_here = !options.addresses.is_empty() || is_emulated_host();
    let outcome = if is_here { measure(&options) } else { run_emulated(&options) };
    outcome.unwrap_or_else(|error| {
        eprintln!("passthrough: {error:#}");
        ExitCode::FAILURE
    })
}

/// Runs this program again, on an emulated host with a virtual function for each VM.
fn run_emulated(options: &Options) -> Result<ExitCode> {
    let mib = u64::from(options.vms) * (MEMORY_MIB + OVERHEAD_MIB) + PAGE_CACHE_MIB;
    let mut host = Host {
        memory_bytes: mib << 20,
        instruction_clock: options.instruction_clock,
        iommufd: options.iommufd,
        ..Host::default()
    };
    host.devices.virtual_functions = options.vms;
    if let Some(file) = &options.json {
        host.writable.extend(path::absolute(file)?.parent().map(Into::into));
    }
    let command = [env::current_exe()?.into()].into_iter().chain(env::args_os().skip(1));
    Ok(host.run(command.collect(), File::open("/dev/null")?)?.into())
}

fn measure(options: &Options) -> Result<ExitCode> {
    let end = options.minutes.map(|minutes| Instant::now() + Duration::from_mins(minutes.into()));
    let setup = options.setup();
    if has_instruction_clock() {
        keep_files_inside(&setup)?;
    }
    let bench = Bench::prepare(setup)?;
    let mut rows: Vec<_> = options.rows().map(Results::new).collect();
    warm_up(&bench, &rows)?;
    for round in 0..options.rounds {
        for results in in_turn(round.into(), rows.iter_mut().filter(|it| it.failure.is_none())) {
            if end.is_some_and(|end| Instant::now() >= end) {
                break;
            }
            results.measure(|&row| bench.run(row, bench.setup.addresses.len()));
            eprintln!("round {}: {}", round + 1, report::progress(results));
        }
        // After each round, so that a run that is cut short leaves its figures.
        if let Some(path) = &options.json {
            fs::write(path, report::json(&rows)?)?;
        }
    }
    print!("{}", report::markdown(&bench, &rows)?);
    Ok(ExitCode::from(u8::from(rows.iter().any(|row| row.failure.is_some()))))
}

/// Takes the costs that only the first trial would have.
fn warm_up(bench: &Bench<'_>, rows: &[Results]) -> Result<()> {
    if is_emulated_host() && !has_instruction_clock() {
        // An emulator gets each page from the machine below when that page is first used, which
        // takes time but no instructions.
        let mib = (free_bytes()? >> 20).saturating_sub(RESERVE_MIB).max(2);
        turnstile::pool::zeroed_ram(mib << 20)?;
    }
    for results in rows.iter().filter(|it| !it.contender.has_device) {
        // The programs and the kernel come into the page cache. A failure will show again.
        let _ = bench.run(results.contender, 1);
    }
    Ok(())
}
