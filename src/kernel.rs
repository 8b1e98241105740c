//! `turnstile kernel`: carries `scripts/fetch-kernel`, since an installed command has no checkout.

use std::process::{Command, ExitStatus};
use std::{fs, io};

use clap::Args;
use turnstile_sys::Context;

use crate::failure::{self, Failure};

#[derive(Clone, Copy, Debug, Args)]
pub struct Options {
    /// The larger kernel, which has drivers for devices that are passed through; give its path to --kernel
    #[arg(long)]
    generic: bool,
}

/// The script prints the kernel's path, or says what is wrong.
pub fn run(options: Options) -> Result<u8, Failure> {
    let status = fetch(options).context("fetch the kernel")?;
    Ok(if status.success() { 0 } else { failure::HOST_FAILED })
}

fn fetch(options: Options) -> io::Result<ExitStatus> {
    let dir = tempfile::tempdir()?;
    let script = dir.path().join("fetch-kernel");
    fs::write(&script, include_str!("../scripts/fetch-kernel"))?;
    fs::write(dir.path().join("common.sh"), include_str!("../scripts/common.sh"))?;
    let flags: &[&str] = if options.generic { &["--generic"] } else { &[] };
    Command::new("bash").arg(script).args(flags).status()
}
