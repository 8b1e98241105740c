//! Runs one VM from start to end.

mod command;
mod console;
mod outcome;
mod socket_cleaner;
mod streams;
mod watch;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use console::Shutdown;
use outcome::CommandRecord;
use socket_cleaner::SocketCleaner;
use turnstile::{Prepared, Vm, VmBuilder};
use turnstile_api::control::StatsSource;
use turnstile_sys::Context;

use crate::args::{RunArgs, VmArgs};
use crate::emulate::{self, Choice, EmulatedVm, Job};
use crate::failure::{self, Failure};
use crate::heap;
use crate::report::{ReportFiles, Reports};
use crate::sandbox::{self, SandboxArgs};
use crate::signals::{self, Signals};
use crate::terminal::{self, Sizes, Stdin};

const SET_UP_CONSOLE: &str = "set up the console";

/// Runs the VM that the flags describe, and returns the exit status.
pub fn run(mut args: VmArgs) -> Result<u8, Failure> {
    args.fill_in_defaults();
    // The report files and the cleaner fork, so they come before any thread.
    let report_files = ReportFiles::open(&args)?;
    let cleaner = match &args.vsock {
        Some(vsock) => Some(SocketCleaner::start(vsock.path())?),
        None => None,
    };
    let signals = set_up_process(args.run.sandbox, failure::HOST_FAILED)?;
    let stdin =
        Stdin::open(args.run.command.terminal_purpose(), &signals).context(SET_UP_CONSOLE)?;

    emulate::refuse_servers_early(&args)?;
    let mut prepared = prepare(args.builder(), &args.run, &stdin)?;
    if let Some(cleaner) = &cleaner {
        cleaner.adopt_socket()?;
    }
    let input = stdin.reader().context(SET_UP_CONSOLE)?;
    let sizes =
        if args.run.command.tty { Some(terminal::sizes().context(SET_UP_CONSOLE)?) } else { None };
    let mut reports = Reports::open(&args, report_files, &signals)?;

    let status = match emulate::choose_host(args.emulate, prepared.is_linux())? {
        Choice::Kvm => {
            let vm = RunningVm::start(prepared)?;
            reports.start(vm.stats_source())?;
            vm.wait(&args.run, input, sizes, &signals)?
        }
        Choice::Emulated { fallback_reason } => {
            prepared.close_shares();
            let vm = EmulatedVm::new(&args, &prepared, fallback_reason, input, sizes)?;
            reports.start(vm.stats_source())?;
            vm.run(&signals)?
        }
    };
    // The reports are printed on a terminal that is no longer raw.
    drop(stdin);
    reports.finish()?;
    Ok(status)
}

/// On the emulated host, runs the VM that the outer process has sent, and returns the exit status.
pub fn run_inner(job: Job) -> Result<u8, Failure> {
    let builder = job.set_up()?;
    let signals = set_up_process(job.run.sandbox, failure::HOST_FAILED)?;
    let stdin =
        Stdin::open(job.run.command.terminal_purpose(), &signals).context(SET_UP_CONSOLE)?;
    let prepared = prepare(builder, &job.run, &stdin)?;
    let input = stdin.reader().context(SET_UP_CONSOLE)?;
    let (outer, sizes) = emulate::Outer::connect().context("reach the outer process")?;
    let sizes = if job.run.command.tty { Some(sizes) } else { None };

    let vm = RunningVm::start(prepared)?;
    let _final_stats = outer.serve(vm.stats_source())?;
    vm.wait(&job.run, input, sizes, &signals)
}

/// Readies this process to run a VM. A forbidden system call will end it with `violation_status`.
pub fn set_up_process(sandbox: SandboxArgs, violation_status: u8) -> Result<Signals, Failure> {
    // Each queue takes descriptors and a thread.
    turnstile_sys::descriptors::allow_all();
    turnstile_sys::descriptors::grow_table(512);
    heap::share_among_threads();
    // A write beyond `ulimit -f` is the guest's to handle.
    signals::ignore_file_size_limit();
    sandbox.prepare(violation_status)?;
    Ok(Signals::take_over()?)
}

/// Gives a guest without a COMMAND the console, and has the library open the VM's files.
fn prepare(mut builder: VmBuilder, args: &RunArgs, stdin: &Stdin) -> Result<Prepared, Failure> {
    if !args.command.is_given() {
        builder = stdin.connect_console(builder).context(SET_UP_CONSOLE)?;
    }
    let prepared = builder.prepare()?;
    for warning in prepared.warnings() {
        log::warn!("{warning}");
    }
    Ok(prepared)
}

/// A VM on this host's KVM.
struct RunningVm {
    vm: Arc<Vm>,
    record: Arc<CommandRecord>,
}

impl RunningVm {
    /// The guest runs its first instruction only once this thread is confined.
    fn start(prepared: Prepared) -> Result<Self, Failure> {
        let vm = Arc::new(prepared.start_paused()?);
        sandbox::enter()?;
        // Resuming fails only if the VM has ended, and then `wait` says why.
        let _ = vm.resume();
        heap::release_free_pages();
        Ok(Self { vm, record: Arc::default() })
    }

    fn stats_source(&self) -> StatsSource {
        let vm = Arc::clone(&self.vm);
        let record = Arc::clone(&self.record);
        Arc::new(move || Some(record.add_to(vm.stats())))
    }

    /// Runs the COMMAND if there is one, waits for the VM to end, and returns the exit status.
    fn wait(
        &self,
        args: &RunArgs,
        input: OwnedFd,
        sizes: Option<Sizes>,
        signals: &Signals,
    ) -> Result<u8, Failure> {
        if args.command.is_given() {
            command::run(&self.vm, args, input, sizes, signals, &self.record)
        } else {
            console::run(&self.vm, args.stop_timeout, signals)
        }
    }
}
