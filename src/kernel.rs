//! `turnstile kernel`: carries `scripts/fetch-kernel`, since an installed command has no checkout.

use std::process::{Command, ExitStatus, Stdio};
use std::{fs, io};

use clap::Args;
use turnstile_initramfs::{CachedKernel, modules_image};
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
    let status = fetch(options, Stdio::inherit()).context("fetch the kernel")?;
    if !status.success() {
        return Ok(failure::HOST_FAILED);
    }
    // The first run would make this, if it can still write to the cache.
    if let Ok(kernel) = CachedKernel::find()
        && let Err(error) = modules_image(kernel.modules())
    {
        log::warn!("guests will get only the modules of their devices: {error}");
    }
    Ok(0)
}

/// Fetches the default kernel, unless it is in the cache.
pub fn ensure_cached() -> Result<(), Failure> {
    const ACTION: &str = "fetch a kernel";
    if CachedKernel::find().is_ok() {
        return Ok(());
    }
    if fetch(Options { generic: false }, Stdio::null()).context(ACTION)?.success() {
        return Ok(());
    }
    Err(Failure::host(ACTION, "the lines above say why; --kernel names one that you have"))
}

fn fetch(options: Options, stdout: Stdio) -> io::Result<ExitStatus> {
    let dir = tempfile::tempdir()?;
    let script = dir.path().join("fetch-kernel");
    fs::write(&script, include_str!("../scripts/fetch-kernel"))?;
    fs::write(dir.path().join("common.sh"), include_str!("../scripts/common.sh"))?;
    let flags: &[&str] = if options.generic { &["--generic"] } else { &[] };
    Command::new("bash").arg(script).args(flags).stdin(Stdio::null()).stdout(stdout).status()
}
