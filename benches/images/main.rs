//! What running a container image costs, beside Docker and QEMU. It needs root and a KVM that runs
//! Linux. `docs/benchmarks.md` has the command and the results.
//!
//! The image has BusyBox and iperf3, and has been run three times before, so its boot is cached.
//! Memory is the proportional set size of all of a VM's processes, with 1 and with 10 idle VMs. TCP
//! is one iperf3 stream of 256 MiB between a guest and the host's loopback, with an MTU of 65,520.

mod network;
mod start;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use turnstile_harness::program::{self, Program};

/// Measures the start, the memory and the network of `--image`.
#[derive(Parser)]
struct Options {
    /// What to measure [default: all]
    #[arg(value_enum)]
    loads: Vec<Load>,

    /// The number of interleaved rounds
    #[arg(long, default_value_t = 5)]
    rounds: usize,

    /// The command to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_turnstile"))]
    turnstile: PathBuf,

    /// Cargo passes this to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Load {
    Start,
    Memory,
    Network,
}

/// What all loads work with.
struct Bench<'a> {
    options: &'a Options,
    dir: &'a Path,
    /// A root with BusyBox and iperf3.
    tree: PathBuf,
}

impl Bench<'_> {
    /// Turnstile with a cache of its own, in which the kernel is linked.
    fn turnstile(&self) -> Command {
        let mut command = Command::new(&self.options.turnstile);
        command.current_dir(self.dir).env("TURNSTILE_CACHE", self.dir.join("cache"));
        command
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let dir = tempfile::tempdir()?;
    let bench = Bench { options: &options, dir: dir.path(), tree: dir.path().join("tree") };
    for program in [Program::BUSYBOX, Program::IPERF3] {
        program::install(&program.path()?, &bench.tree, &Path::new("/bin").join(program.name))?;
    }
    for applet in ["sh", "true", "sleep"] {
        std::os::unix::fs::symlink("busybox", bench.tree.join("bin").join(applet))?;
    }
    let cache = turnstile_initramfs::cache_dir().unwrap_or_default();
    std::fs::create_dir(dir.path().join("cache"))?;
    std::os::unix::fs::symlink(cache.join("distribution"), dir.path().join("cache/distribution"))?;

    let wants = |load| options.loads.is_empty() || options.loads.contains(&load);
    start::make_image(&bench)?;
    if wants(Load::Start) {
        println!("{}", start::time(&bench)?);
    }
    if wants(Load::Memory) {
        println!("{}", start::weigh(&bench)?);
    }
    if wants(Load::Network) {
        println!("{}", network::stream(&bench)?);
    }
    Ok(())
}
