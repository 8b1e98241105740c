//! Runs one VM from start to end.

mod command;
mod console;
mod outcome;
mod socket_cleaner;
mod streams;
mod watch;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

pub use console::Shutdown;
use outcome::CommandRecord;
use socket_cleaner::SocketCleaner;
use turnstile::{Prepared, Vm};

use crate::args::VmArgs;
use crate::failure::{self, Failure};
use crate::report::{ReportFiles, Reports, StatsSource};
use crate::resident::release_start_up_pages;
use crate::signals::{self, Signals};
use crate::terminal::{self, Sizes};
use crate::{emulate, say};

/// What the user types, and the sizes of the user's window if the guest has a use for them.
pub struct Input {
    pub bytes: OwnedFd,
    pub sizes: Option<Sizes>,
}

/// Returns the exit status.
pub fn run(args: &VmArgs) -> Result<u8, Failure> {
    lift_limits();
    // These two fork, so they come before any thread.
    let report_files = ReportFiles::open(args)?;
    let cleaner_failed = |error| Failure::host("see to the removal of --vsock", error);
    let cleaner = match &args.vsock {
        Some(vsock) => Some(SocketCleaner::start(vsock.path()).map_err(cleaner_failed)?),
        None => None,
    };
    args.sandbox.prepare(failure::HOST_FAILED)?;
    let signals = Signals::take_over().map_err(|error| Failure::host("take signals", error))?;
    let console_failed = |error| Failure::host("set up the console", error);
    let (bytes, raw_mode) =
        terminal::input(args.terminal_use(), &signals).map_err(console_failed)?;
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
    if let Some(cleaner) = &cleaner {
        cleaner.adopt_socket().map_err(cleaner_failed)?;
    }
    if let Some((outer, sizes)) = emulate::Outer::connect()? {
        let input = Input { bytes, sizes: args.command.tty.then_some(sizes) };
        return run_here(args, prepared, input, &signals, |source| outer.serve(source));
    }

    let sizes = args.command.tty.then(terminal::sizes).transpose().map_err(console_failed)?;
    let input = Input { bytes, sizes };
    let mut reports = Reports::open(args, report_files, &signals)?;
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
    let record = Arc::<CommandRecord>::default();
    let _following = follow(&stats_source(Arc::clone(&vm), Arc::clone(&record)))?;
    if args.sandbox.level() != turnstile::Sandbox::Off {
        release_start_up_pages();
    }
    if args.command.is_given() {
        command::run(&vm, args, input, signals, &record)
    } else {
        console::run(&vm, args.stop_timeout, signals)
    }
}

fn stats_source(vm: Arc<Vm>, record: Arc<CommandRecord>) -> StatsSource {
    Arc::new(move || Some(record.add_to(vm.stats())))
}

/// Each queue takes descriptors and a thread, and a write beyond `ulimit -f` is the guest's to handle.
pub fn lift_limits() {
    turnstile_sys::descriptors::allow_all();
    signals::ignore_file_size_limit();
}
