//! Runs one VM from start to end.

mod command;
mod console;
pub mod exec;
mod idle;
mod outcome;
mod process;
mod running;
mod snapshot_thread;
mod socket_cleaner;
mod streams;
mod watch;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use console::Shutdown;
use running::RunningVm;
use socket_cleaner::SocketCleaner;
use turnstile::{Prepared, VmConfig};
use turnstile_sys::Context;

use crate::args::{RunArgs, VmArgs};
use crate::control::Server;
use crate::detach::{self, Launcher, Side};
use crate::emulate::{self, Choice, Dialer, EmulatedVm, Job, Relays, Stager};
use crate::failure::{self, Failure};
use crate::report::{ReportFiles, Reports};
use crate::sandbox::SandboxArgs;
use crate::signals::{self, Signals};
use crate::source::Source;
use crate::terminal::{self, Sizes, Stdin};
use crate::{heap, image};

const SET_UP_CONSOLE: &str = "set up the console";

/// Runs the VM that the flags describe, and returns the exit status.
pub fn run(mut args: VmArgs) -> Result<u8, Failure> {
    // A pull shows its progress to the caller, so it comes before detaching.
    if let Err(failure) = image::provide(&mut args) {
        // This leaves no report of an earlier run.
        ReportFiles::open(&args)?;
        return Err(failure);
    }
    // Detaching, the boot cache, the report files and the cleaner fork, so they come before any thread.
    let mut launcher = None;
    if args.run.detach {
        match detach::detach(&args.run)? {
            Side::Launcher(status) => return Ok(status),
            Side::Vm(to_launcher) => launcher = Some(to_launcher),
        }
    }
    // A snapshot that cannot be read leaves no report of an earlier run either.
    let source = args.fill_in_defaults().and_then(|()| find_source(&args));
    if let Ok(Source::Snapshot(restore)) = &source {
        args.take_from_snapshot(restore.config());
    }
    let report_files = ReportFiles::open(&args)?;
    let source = source?;
    let cleaner = start_cleaner(source.config())?;
    let signals = set_up_process(args.run.sandbox, failure::HOST_FAILED)?;
    let stdin =
        Stdin::open(args.run.command.terminal_purpose(), &signals).context(SET_UP_CONSOLE)?;

    emulate::refuse_servers_early(&args)?;
    let mut prepared = prepare(source, &args.run, &stdin)?;
    if let Some(cleaner) = &cleaner {
        cleaner.adopt_socket()?;
    }
    let input = stdin.reader().context(SET_UP_CONSOLE)?;
    let sizes =
        if args.run.command.tty { Some(terminal::sizes().context(SET_UP_CONSOLE)?) } else { None };
    let mut reports = Reports::open(&args, report_files, &signals)?;
    let on_up = report_up(launcher, reports.id())?;

    let origin = prepared.snapshot_origin().seal();
    let config = prepared.config().clone();

    let status = match emulate::choose_host(args.emulate, prepared.is_linux())? {
        Choice::Kvm => {
            let vm = RunningVm::start(prepared, &args.run, &signals, |_| {})?;
            let sessions = Server::handler(Arc::clone(&vm) as _, &args.run, &config, origin, false);
            reports.start(vm.stats_source(), sessions)?;
            wait(&vm, &args.run, input, sizes, &signals, on_up)?
        }
        Choice::Emulated { fallback_reason } => {
            prepared.end_helpers();
            let relays = Relays { input, sizes, on_up: Box::new(on_up) };
            let vm = EmulatedVm::new(&args, &mut prepared, fallback_reason, relays)?;
            let sessions = Server::handler(vm.backend(), &args.run, &config, origin, true);
            reports.start(vm.stats_source(), sessions)?;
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
    let source = job.set_up()?;
    let stager = Stager::start()?;
    let dialer = job.vsock_path().map(Dialer::start).transpose()?;
    let signals = set_up_process(job.run.sandbox, failure::HOST_FAILED)?;
    let stdin =
        Stdin::open(job.run.command.terminal_purpose(), &signals).context(SET_UP_CONSOLE)?;
    let prepared = prepare(source, &job.run, &stdin)?;
    let input = stdin.reader().context(SET_UP_CONSOLE)?;
    let (outer, sizes) = emulate::Outer::connect().context("reach the outer process")?;
    let sizes = if job.run.command.tty { Some(sizes) } else { None };

    let vm = RunningVm::start(prepared, &job.run, &signals, |vm| {
        vm.set_vsock_connector(outer.vsock_connector());
    })?;
    let outer = outer.serve(Arc::clone(&vm) as _, vm.stats_source(), stager, dialer)?;
    let status = wait(&vm, &job.run, input, sizes, &signals, || outer.report_up())?;
    outer.flush_vsock(job.run.stop_timeout).map(|()| status)
}

fn find_source(args: &VmArgs) -> Result<Source, Failure> {
    if let Some(dir) = &args.restore {
        return Source::restored(dir, args);
    }
    let builder = args.builder();
    Ok(match image::boot_cache::find(args, builder.config()) {
        Some(restore) => Source::booted(restore, args),
        None => Source::Boot(builder.into()),
    })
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

fn start_cleaner(config: &VmConfig) -> Result<Option<SocketCleaner>, Failure> {
    match &config.virtio.vsock {
        // A device that serves only the agent has no socket.
        Some(vsock) if !vsock.path().as_os_str().is_empty() => {
            Ok(Some(SocketCleaner::start(vsock.path())?))
        }
        _ => Ok(None),
    }
}

/// Gives a guest without a COMMAND the console, and has the library open the VM's files.
fn prepare(mut source: Source, args: &RunArgs, stdin: &Stdin) -> Result<Prepared, Failure> {
    if !args.command.is_given() {
        let (input, output) = stdin.console().context(SET_UP_CONSOLE)?;
        source = source.with_console(input, output);
    }
    let prepared = source.prepare()?;
    for warning in prepared.warnings() {
        log::warn!("{warning}");
    }
    Ok(prepared)
}

/// Returns the function that tells the launcher, if there is one, that the VM is up.
fn report_up(
    launcher: Option<Launcher>,
    id: Option<&str>,
) -> Result<impl FnOnce() + Send + use<>, Failure> {
    if launcher.is_some() && id.is_none() {
        return Err(Failure::host("detach", "the VM has no control socket; --id says why"));
    }
    let id = id.unwrap_or_default().to_owned();
    Ok(move || {
        if let Some(launcher) = launcher {
            launcher.report_up(&id);
        }
    })
}

/// Runs the COMMAND if there is one, waits for the VM to end, and returns the exit status.
///
/// `on_up` is called for a detached VM, once its COMMAND has started or its agent has answered.
fn wait(
    vm: &RunningVm,
    args: &RunArgs,
    input: OwnedFd,
    sizes: Option<Sizes>,
    signals: &Signals,
    on_up: impl FnOnce(),
) -> Result<u8, Failure> {
    let on_up = || {
        if args.detach {
            on_up();
        }
    };
    if args.command.is_given() {
        return command::run(vm, args, input, sizes, signals, on_up);
    }
    if args.detach
        && let Err(status) = idle::wait_for_agent(&vm.vm, signals)
    {
        return Ok(if vm.is_saved() { 0 } else { status });
    }
    on_up();
    console::run(vm, args.stop_timeout, signals)
}
