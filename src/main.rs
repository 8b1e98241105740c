//! The `turnstile` command. A run of a VM starts at [`run::run`].

mod args;
mod cli;
mod control;
mod detach;
mod doctor;
mod emulate;
mod failure;
mod firecracker;
mod heap;
mod helper;
mod image;
mod kernel;
mod logger;
mod manage;
mod manual;
mod output;
mod pool;
mod report;
mod run;
mod sandbox;
mod signals;
mod source;
#[cfg(feature = "study")]
mod study;
mod terminal;
mod threads;
mod top;
mod units;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::Parser;

use crate::cli::{Cli, Command};
use crate::failure::Failure;
use crate::output::say;

fn main() -> ExitCode {
    // This executable is also the file server, and PID 1 of the emulated host.
    turnstile::serve_if_child();
    turnstile_emulator::serve_if_inside();
    turnstile::allow_mapped_disks();
    if let Some(job) = emulate::Job::received() {
        let has_command = job.as_ref().is_ok_and(|job| job.run.command.is_given());
        return exit_code(has_command, || run::run_inner(job?));
    }
    let words: Vec<_> = std::env::args_os().collect();
    if firecracker::Flags::are_given(&words) {
        return exit_code(false, || firecracker::run(&words));
    }

    let cli = match Cli::try_parse_from(&words) {
        Ok(cli) => cli,
        Err(error) => return refuse(&error, &words),
    };
    logger::log_to_stderr(cli.log_level);
    let has_command = cli.vm.has_command() || matches!(cli.command, Some(Command::Exec(_)));
    exit_code(has_command, || match cli.command {
        None => run::run(cli.vm),
        Some(Command::Ps(options)) => manage::ps::run(options),
        Some(Command::Exec(options)) => run::exec::run(options),
        Some(Command::Cp(options)) => manage::cp::run(&options),
        Some(Command::Image(subcommand)) => image::run(subcommand),
        Some(Command::Logs(options)) => manage::logs::run(&options),
        Some(Command::Stop(options)) => manage::stop::run(&options),
        Some(Command::Snapshot(options)) => manage::snapshot::run(&options),
        Some(Command::Doctor) => doctor::run(),
        Some(Command::Kernel(options)) => kernel::run(options),
        Some(Command::Manual) => manual::print_page(),
        Some(Command::Completions { shell }) => manual::print_completions(shell),
        Some(Command::Top(options)) => top::run(options),
        Some(Command::Pool(options)) => pool::run(options),
        #[cfg(feature = "study")]
        Some(Command::Study(study)) => study::run(*study),
    })
}

/// Prints what is wrong with the command line, or the help or version that it asks for.
fn refuse(error: &clap::Error, words: &[OsString]) -> ExitCode {
    if error.use_stderr() {
        report::remove_stale_json(words);
    }
    // A closed stream leaves nobody to tell.
    let _ = error.print();
    if !error.use_stderr() {
        ExitCode::SUCCESS
    } else if args::seems_to_have_command(words) || words.get(1).is_some_and(|word| word == "exec")
    {
        failure::HOST_FAILED.into()
    } else {
        failure::BAD_CONFIGURATION.into()
    }
}

/// Does `work`, and prints its failure. The low statuses belong to the COMMAND, if there is one.
fn exit_code(has_command: bool, work: impl FnOnce() -> Result<u8, Failure>) -> ExitCode {
    let status = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(status)) => status,
        Ok(Err(failure)) => {
            say!("{}", failure.message);
            if has_command { failure::HOST_FAILED } else { failure.status }
        }
        // Unwinding has restored the terminal, and the panic's message is already out.
        Err(_) => failure::HOST_FAILED,
    };
    status.into()
}
