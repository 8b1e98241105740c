//! Runs one VM from start to end.

mod command;
mod console;
mod janitor;
mod streams;
mod watch;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use janitor::Janitor;
use turnstile::Prepared;

use crate::args::VmArgs;
use crate::failure::{self, Failure};
use crate::report::{Reports, StatsSource};
use crate::resident::release_start_up_pages;
use crate::signals::Signals;
use crate::terminal::{self, Sizes};
use crate::{emulate, say};

/// What the user types, and the sizes of the user's window if the guest has a use for them.
pub struct Input {
    pub bytes: OwnedFd,
    pub sizes: Option<Sizes>,
}

/// Returns the exit status.
pub fn run(args: &VmArgs) -> Result<u8, Failure> {
    let janitor_failed = |error| Failure::host("see to the removal of --vsock", error);
    let janitor = args.vsock.as_ref().map(|vsock| Janitor::start(vsock.path()));
    let janitor = janitor.transpose().map_err(janitor_failed)?;
    args.sandbox.prepare(failure::HOST_FAILED)?;
    let signals = Signals::take_over().map_err(|error| Failure::host("take signals", error))?;
    let console_failed = |error| Failure::host("set up the console", error);
    let (bytes, raw_mode) =
        terminal::input(args.terminal_use(), &signals).map_err(console_failed)?;
    // Each interrupt vector of a device takes one.
    if !args.passthrough.devices.is_empty() {
        turnstile_devices::descriptors::allow_all();
    }
    let mut builder = args.builder();
    if !args.command.is_given() {
        let output = io::stdout().as_fd().try_clone_to_owned().map_err(console_failed)?;
        let input = bytes.try_clone().map_err(console_failed)?;
        builder = builder.console_input(input).console_output(output);
    }

    // Before connecting, because a stock server exits once its one client has gone.
    if !args.servers.is_empty() && emulate::is_due(args) {
        emulate::refuse_sockets(&args.servers)?;
    }
    let mut prepared = builder.prepare()?;
    prepared.warnings().iter().for_each(|warning| say!("warning: {warning}"));
    janitor.iter().try_for_each(Janitor::take_note).map_err(janitor_failed)?;
    if let Some((outer, sizes)) = emulate::Outer::connect()? {
        let input = Input { bytes, sizes: args.command.tty.then_some(sizes) };
        return run_here(args, prepared, input, &signals, |source| outer.serve(source));
    }

    let sizes = args.command.tty.then(terminal::sizes).transpose().map_err(console_failed)?;
    let input = Input { bytes, sizes };
    let mut reports = Reports::open(args, &signals)?;
    let mut stats = None;
    let mut follow = |source: &StatsSource| reports.follow(stats.insert(Arc::clone(source)));
    let status = match args.emulate.cause(prepared.is_linux())? {
        Some(cause) => {
            prepared.close_shares();
            emulate::run(args, &prepared, &cause, input, &signals, &mut follow)
        }
        None => run_here(args, prepared, input, &signals, &mut follow),
    }?;
    drop(raw_mode);
    stats.and_then(|source| source()).map(|stats| reports.finish(&stats)).transpose()?;
    Ok(status)
}

/// Runs the VM on this host's KVM. What `follow` returns is kept until the VM has ended.
fn run_here<T>(
    args: &VmArgs,
    prepared: Prepared,
    input: Input,
    signals: &Signals,
    follow: impl FnOnce(&StatsSource) -> Result<T, Failure>,
) -> Result<u8, Failure> {
    let vm = Arc::new(prepared.start_paused()?);
    args.sandbox.enter()?;
    // If it has ended, the wait says why.
    let _ = vm.resume();
    let verdict = Arc::<command::Verdict>::default();
    let observed = (Arc::clone(&vm), Arc::clone(&verdict));
    let _following = follow(&(Arc::new(move || Some(observed.1.add_to(observed.0.stats()))) as _))?;
    if args.sandbox.level() != turnstile::Sandbox::Off {
        release_start_up_pages();
    }
    if args.command.is_given() {
        command::run(&vm, &args.command, input, signals, &verdict)
    } else {
        console::run(&vm, signals)
    }
}

/// How long a guest has to shut down once it is told to hurry.
fn grace() -> Duration {
    // Emulation is slow, and a guest that is cut short leaves its disks dirty.
    Duration::from_secs(if turnstile_emulator::is_emulated_host() { 15 } else { 5 })
}
