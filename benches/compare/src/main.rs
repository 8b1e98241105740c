//! Measures Turnstile beside other VMMs. `docs/benchmarks.md` has the commands and the results.
//!
//! # Contenders
//!
//! Each VM has one vCPU and 256 MiB, and no thread is pinned. Disks are raw, go through the host's
//! page cache and honour flushes. A share has one request queue, and its server has the cache mode
//! `auto` and its default sandbox.
//!
//! - `turnstile` and `turnstile-share` have default flags, and so the sandbox. Another `turnstile-`
//!   name changes one option. `turnstile+fsd`, `+c` and `+rust` use `--fs` with `turnstile-fsd` or
//!   a stock virtiofsd.
//! - `firecracker-{sync,async}-{mmio,pci}` are both block engines on both transports.
//! - `cloud-hypervisor` has its default disk on io_uring, and `-sync` has plain system calls. With
//!   `+c` or `+rust` it has a stock virtiofsd, which with `-pool` has a thread for each CPU.
//! - `qemu` is q35 with qboot, vhost-net and a polling I/O thread on io_uring. `-no-poll` does not
//!   poll.
//! - `host` has no VM. It calls `pread` or `pwrite` on one thread, or runs fio with io_uring for
//!   the direct and cold loads.
//!
//! The best peer is the mode of Firecracker, Cloud Hypervisor or QEMU with the best median of the
//! figure in question, so speed and exits may be held against different modes. A contender that
//! fails a check of its data has no figures for that load.
//!
//! # Loads with a Linux guest
//!
//! All contenders get one kernel, initramfs and command line, to which Turnstile adds its defaults.
//! A measured window follows a warm-up. Figures are for one request, file or MiB.
//!
//! - `fio-{read,write}-{1,4,32}` are fio's random, direct 4 KiB requests through libaio to a cached
//!   image of 16 MiB. With `-batch`, they are submitted together once the last ones have all
//!   completed. `fio-read-busy` is depth 1 beside a `SCHED_IDLE` thread that never sleeps.
//! - `share-` loads read and write a cached file directly, one request at a time; list a tree with
//!   each file's size; and unpack it with `tar`. Its files have 1,000 bytes, 100 to a directory.
//! - `pmem-read` and `dax-write` go through 256 MiB of a cached file, once and in order.
//! - `socket-` loads send or receive bursts of 16 MiB. With `-rr` they send 16 bytes and wait for
//!   one, with `TCP_NODELAY`. QEMU takes part only in TCP, since its vsock does not end in a Unix
//!   socket.
//! - `linux`, `command`, `restore-linux`, `clones` and `balloon` are described in their modules
//!   under `suite/`.
//!
//! Exits, those that reached user space, and EPT violations are KVM's `exits`, `fpu_reload` and
//! `pf_taken` in debugfs, which a locked-down kernel does not offer. On the instruction clock, idle
//! time is taken out of the instructions and shown as "Idle %", but stays in the p99.
//!
//! # Loads with the bare guest
//!
//! This guest polls the used ring, asks for no interrupts, and rings the doorbell only when the
//! device asks for that. On a share it speaks FUSE itself and caches nothing. Each trial is a new
//! VM, and a timed load follows 30 ms of the same load. Offsets are random, and the same for all
//! contenders in a round. The guest checks the ends of every read, and the host looks for the first
//! 8 MiB that were written.
//!
//! - `{read,write}-{1,32,large,paced}` are 4 KiB at depth 1 or 32, 1 MiB at depth 4, and 4 KiB at
//!   1,000 a second.
//! - `direct-` loads bypass the host's page cache, and `cold-` loads read an image that was dropped
//!   from it.
//! - `beside-{flush,cold,throttled}` are `read-1` while the same queue carries flushed writes, cold
//!   reads, or writes that are limited to 100 a second.
//! - `start` runs from `exec` to the guest's first byte, and `idle` measures a halted guest.
//! - `crowd-idle` has 100 halted VMs, and `crowd-busy-` sums the speed of 8 that read at once.
//! - `fs-` loads send their requests to a share. `fs-first-read`, `fs-dax` and `fs-dax-cold` read
//!   128 MiB once.
//! - `overlay-` and `qcow2-` read through an empty overlay, or from a qcow2 copy with 64 KiB
//!   clusters.
//!
//! Rates and latencies come from the guest's time-stamp counter, and percentiles are at most 1/64
//! too high. "VMM CPU" is that of the VMM and any server, whether they work or poll. It leaves out
//! the vCPU's thread, so it is too low where that thread serves the disk. "Resident" is the `Rss`
//! of every mapping but the guest's memory, and "Anonymous" is the part that each further VM costs.
//!
//! On a host that is itself a VM, speed falls by far more than the stolen time. `--attempts`
//! repeats a trial that loses over 3%, and keeps the attempt with the least stolen time, whatever
//! its result.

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
mod reference;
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

use std::path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use itertools::Itertools;

use crate::bench::Bench;
use crate::contenders::Contenders;
use crate::experiment::Experiment;
use crate::linux::Linux;
use crate::options::{Options, choose};
use crate::reference::Reference;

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
    let has_debug_build = contenders.have_debug_build()?;
    ensure!(
        options.allow_debug_build || !has_debug_build,
        "this program or Turnstile is a debug build; build with --release, or give --allow-debug-build"
    );
    let recorded =
        if let Some(file) = &options.beside { Some(Reference::load(file)?) } else { None };
    if let Some(file) = &mut options.record {
        *file = path::absolute(&file)?;
    }
    let directory = match &options.staged {
        Some(staged) => emulated::enter(staged, &contenders, options.record_dir())?,
        None => bench::make_directory(&options)?,
    };
    let linux = Linux::find(&options)?;
    if let Some(linux) = &linux
        && options.staged.is_none()
    {
        guest_files::make(linux, &experiments, options.files, directory.path())?;
        if options.instruction_clock {
            return emulated::run(directory.path(), linux, &contenders, options.record_dir());
        }
    }
    let bench = Bench::new(&options, directory, linux, experiments.iter().any(|it| it.uses_image))?;
    let mark = if has_debug_build { " (debug build)" } else { "" };
    compare(&bench, &experiments, &contenders, recorded, mark, &options)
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
    recorded: Option<Reference>,
    mark: &str,
    options: &Options,
) -> Result<ExitCode> {
    let preamble = report::preamble(bench, contenders, options)?;
    println!("{preamble}");
    let mut figures = Reference::new(&preamble);
    let mut verdicts = Vec::new();
    let mut failed = false;
    for batch in experiments.chunk_by(Experiment::shares_a_boot_with) {
        let tables = rounds::measure(batch, bench, &contenders.present, options)?;
        for (experiment, rows) in batch.iter().zip(tables) {
            if !rows.is_empty() {
                println!("{}", report::section(experiment, &rows, mark));
            }
            figures.add(experiment, &rows);
            verdicts.extend(report::verdicts(experiment, &rows));
            failed |= rows.iter().any(|row| row.failure.is_some());
        }
    }
    if !verdicts.is_empty() {
        println!("{}", report::targets(verdicts, mark));
    }
    if let Some(recorded) = recorded {
        print!("{}", figures.beside(&recorded));
    }
    if let Some(file) = &options.record
        && !failed
    {
        figures.save(file)?;
    }
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
