//! What this program does when it is not PID 1. The host and the kernel run it as `/proc/1/exe`,
//! since a root need not have any program of its own.

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use turnstile_init::copy::{self, Trust};

use crate::modprobe;

pub fn run() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    match dispatch(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(args: &[OsString]) -> Result<()> {
    match args {
        [tool, source, follow] if tool == copy::SEND_TOOL => {
            copy::send(Path::new(source), follow == "true", BufWriter::new(io::stdout().lock()))
        }
        [tool, destination] if tool == copy::RECEIVE_TOOL => {
            copy::receive(BufReader::new(io::stdin()), Path::new(destination), Trust::Full)
        }
        // Linux's `call_modprobe` passes these.
        [quiet, dashes, alias] if quiet == "-q" && dashes == "--" => {
            modprobe::load(&alias.to_string_lossy())
        }
        _ => bail!("this program runs only as a guest's PID 1"),
    }
}
