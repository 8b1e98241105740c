//! The `turnstile` command.

mod args;
mod doctor;
mod emulate;
mod failure;
mod firecracker;
mod helper;
mod kernel;
mod manual;
mod pool;
mod report;
mod resident;
mod run;
mod sandbox;
mod signals;
#[cfg(feature = "study")]
mod study;
mod terminal;
mod top;
mod units;

use std::panic::UnwindSafe;
use std::process::ExitCode;

use clap::Parser;

use crate::args::{Cli, Command};
use crate::failure::Failure;

/// Writes one line of Turnstile's own to stderr. Unlike `eprintln!`, it survives a closed one.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        let line = format!("turnstile: {}\n", format_args!($($text)*));
        let _ = std::io::stderr().write_all($crate::terminal::with_line_ends(line).as_bytes());
    }};
}
pub(crate) use say;

fn main() -> ExitCode {
    turnstile::serve_if_child();
    turnstile_emulator::serve_if_inside();
    resident::share_one_heap();
    let words: Vec<_> = std::env::args_os().collect();
    if firecracker::Flags::are_given(&words) {
        return conclude(false, || firecracker::run(&words));
    }
    let parsed = Cli::try_parse_from(&words);
    if parsed.as_ref().is_err_and(clap::Error::use_stderr) {
        report::remove_stale_json(&words);
    }
    let cli = match parsed {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && args::seems_to_have_command(&words) => {
            let _ = error.print();
            return failure::HOST_FAILED.into();
        }
        Err(error) => error.exit(),
    };
    conclude(cli.vm.command.is_given(), || match cli.command {
        Some(Command::Doctor) => doctor::run(),
        Some(Command::Kernel(options)) => kernel::run(options),
        Some(Command::Manual) => manual::print_page(),
        Some(Command::Completions { shell }) => manual::print_completions(shell),
        Some(Command::Top(options)) => top::run(options),
        Some(Command::Pool(options)) => pool::run(options),
        #[cfg(feature = "study")]
        Some(Command::Study(study)) => study::run(*study),
        None => run::run(&emulate::adapt_if_relocated(cli.vm.settled())?),
    })
}

/// With a COMMAND, the low statuses belong to that.
fn conclude(
    has_command: bool,
    work: impl FnOnce() -> Result<u8, Failure> + UnwindSafe,
) -> ExitCode {
    // Unwinding restores the terminal, and the panic's message is already out.
    let status = std::panic::catch_unwind(work).unwrap_or(Ok(failure::HOST_FAILED));
    ExitCode::from(status.unwrap_or_else(|failure| {
        say!("{}", failure.message);
        if has_command { failure::HOST_FAILED } else { failure.status }
    }))
}
