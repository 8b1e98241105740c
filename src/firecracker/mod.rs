//! Runs a VM as Firecracker would. `docs/firecracker.md` lists what differs.

mod api;
mod flags;

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use api::Api;
use clap::Parser;
pub use flags::Flags;
use log::{Level, LevelFilter};
use rustix::time::{ClockId, clock_gettime};
use turnstile::{End, Transport, Vm, VmBuilder};
use turnstile_api::control::ControlSocket;
use turnstile_api::firecracker::{self, Action, Environment, Instance, Metrics, StartUp};
use turnstile_sys::sandbox::{CustomFilters, Policy, Role};
use turnstile_sys::wait_readable;

use crate::failure::Failure;
use crate::run::{Shutdown, set_up_process};
use crate::signals::{Listener, Signals};
use crate::terminal::{Purpose, Stdin};
use crate::{logger, output, report};

// Firecracker's exit statuses.
const FAILED: u8 = 1;
const FORBIDDEN_CALL: u8 = 148;
const BAD_FLAGS: u8 = 153;

const METRICS_INTERVAL: Duration = Duration::from_mins(1);

/// What this process provides around the VM: its flags, console, control socket and sandbox.
struct Frontend<'a> {
    flags: &'a Flags,
    signals: &'a Signals,
    /// The user's own seccomp filters.
    filters: Option<Arc<CustomFilters>>,
    /// Stdin stays open after a start that fails, since only one thread can read the keyboard.
    stdin: Option<Stdin>,
    control: Option<ControlSocket>,
    /// When the VM started, until the guest has said that it has booted.
    boot_start: Option<Clocks>,
}

/// The monotonic clock and this process's CPU time.
struct Clocks {
    real_us: u64,
    cpu_us: u64,
}

/// Returns the exit status.
pub fn run(words: &[OsString]) -> Result<u8, Failure> {
    let flags = match Flags::try_parse_from(words) {
        Ok(flags) => flags,
        Err(error) => {
            // A closed stream leaves nobody to tell.
            let _ = error.print();
            return Ok(if error.use_stderr() { BAD_FLAGS } else { 0 });
        }
    };
    if let Some(text) = information(&flags)? {
        return output::print(text);
    }
    let filters = read_filters(&flags)?;
    // The broker is a copy of this process, and so comes before any thread.
    let mut api = None;
    if !flags.no_api {
        let served = Api::serve(&flags, filters.clone());
        api = Some(served.map_err(|error| fail(flags.api_sock.display(), error))?);
    }
    let signals = set_up_process(flags.sandbox, FORBIDDEN_CALL)?;
    let link = api.as_ref().map(Api::link).transpose();
    let link = link.map_err(|error| fail("cannot reach the broker", error))?;
    let metadata_limit = flags.mmds_size_limit.unwrap_or(flags.http_api_max_payload_size);
    let mut instance = Instance::new(&flags.id, start_up_times(&flags), metadata_limit, link);
    // The API can change the level at any time, so the log does its own filtering.
    logger::install(instance.log.clone(), LevelFilter::Trace);
    let mut frontend = Frontend {
        flags: &flags,
        signals: &signals,
        filters,
        stdin: None,
        control: None,
        boot_start: None,
    };
    frontend.configure(&mut instance)?;

    let signal = signals.listen(|signals| frontend.serve(&mut instance, &mut api, signals))?;
    let ended = finish(instance.vm(), signal, &signals);
    let (end, signal) = ended.map_err(|error| fail("cannot wait", error))?;
    instance.flush_metrics_or_warn();
    // Firecracker cannot tell a panic from the reboot that follows it.
    let (level, status) = match (&end, signal) {
        (_, Some(signal)) => (Level::Info, 128 + signal),
        (End::PowerOff | End::Reboot, _) => (Level::Info, 0),
        (End::Panic, _) => (Level::Error, 0),
        _ => (Level::Error, FAILED),
    };
    log::log!(level, "{end}");
    Ok(status)
}

/// What is to be printed in place of running a VM, if anything.
fn information(flags: &Flags) -> Result<Option<String>, Failure> {
    let text = if flags.version {
        // Clients take the API's version from the first line, and expect this word before it.
        let own = env!("CARGO_PKG_VERSION");
        format!("Firecracker v{}\n\nThis is Turnstile {own}, with that API.", firecracker::VERSION)
    } else if flags.snapshot_version {
        firecracker::snapshot_version()
    } else if let Some(path) = &flags.describe_snapshot {
        firecracker::describe_snapshot(path)
            .map_err(|error| fail(format!("--describe-snapshot {}", path.display()), error))?
    } else {
        return Ok(None);
    };
    Ok(Some(text + "\n"))
}

fn read_filters(flags: &Flags) -> Result<Option<Arc<CustomFilters>>, Failure> {
    let Some(path) = &flags.seccomp_filter else { return Ok(None) };
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(CustomFilters::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        CustomFilters::parse(&bytes)
    };
    match read() {
        Ok(filters) => Ok(Some(Arc::new(filters))),
        Err(error) => Err(fail(format!("--seccomp-filter {}", path.display()), error)),
    }
}

/// The time since the jailer started, if it has said when that was.
fn start_up_times(flags: &Flags) -> StartUp {
    let now = Clocks::now();
    let jailer_cpu_us = flags.parent_cpu_time_us.unwrap_or(0);
    let cpu_since = |start| now.cpu_us.saturating_sub(start).saturating_add(jailer_cpu_us);
    StartUp {
        real_us: flags.start_time_us.map_or(0, |start| now.real_us.saturating_sub(start)),
        cpu_us: flags.start_time_cpu_us.map_or(0, cpu_since),
    }
}

/// Waits for the VM's end and for the readers of its vsock data. As in Firecracker, a signal ends
/// both waits at once. Returns the end, and the signal if one has come.
fn finish(
    vm: Option<&Arc<Vm>>,
    signal: Option<u8>,
    signals: &Signals,
) -> io::Result<(End, Option<u8>)> {
    let Some(vm) = vm else { return Ok((End::Stopped, signal)) };
    if signal.is_some() {
        vm.stop();
        return Ok((vm.wait(), signal));
    }
    let end = vm.wait();
    signals.listen(|signals| {
        let mut shutdown = Shutdown::new(signals, Duration::ZERO);
        shutdown.flush_vsock(vm)?;
        Ok((end, shutdown.signal()))
    })
}

impl Frontend<'_> {
    /// Applies the flags, and then the configuration file, which also starts the VM.
    fn configure(&mut self, instance: &mut Instance) -> Result<(), Failure> {
        let mut actions = Vec::new();
        if let Some(metrics_path) = self.flags.metrics_path.clone() {
            actions.push(Action::set_metrics(Metrics {
                metrics_path,
                emit_id: false,
                properties: None,
            }));
        }
        actions.push(Action::set_logger(self.flags.logger()));
        for action in actions {
            instance.perform(action, self).map_err(|error| fail("cannot open", error))?;
        }
        if !self.flags.no_api {
            // Clients wait for this line, as Firecracker has it.
            log::info!("API server started.");
        }
        if let Some(file) = &self.flags.metadata {
            let mut load = || instance.perform(Action::of_metadata_file(&fs::read(file)?)?, self);
            load().map_err(|error| fail(format!("--metadata {}", file.display()), error))?;
        }
        let Some(file) = &self.flags.config_file else { return Ok(()) };
        self.perform_file(instance, file)
            .map_err(|error| fail(format!("--config-file {}", file.display()), error))
    }

    fn perform_file(&mut self, instance: &mut Instance, file: &Path) -> anyhow::Result<()> {
        for action in Action::of_file(&fs::read(file)?)? {
            instance.perform(action, self)?;
        }
        Ok(())
    }

    /// Serves the API until the VM has ended, or returns the signal that has come first.
    fn serve(
        &mut self,
        instance: &mut Instance,
        api: &mut Option<Api>,
        signals: &Listener,
    ) -> Result<Option<u8>, Failure> {
        let cannot_wait = |error| fail("cannot wait", error);
        let mut metrics_due = Instant::now() + METRICS_INTERVAL;
        loop {
            let vm = instance.vm().cloned();
            let boot_timer = match (&vm, &self.boot_start) {
                (Some(vm), Some(_)) => Some(vm.boot_timer()),
                _ => None,
            };
            let sources = [boot_timer, vm.as_deref().map(Vm::as_fd), api.as_ref().map(Api::as_fd)];
            // The signals stand in for each absent source. They are polled last and acted on first,
            // so a stand-in is never taken for its source.
            let [timer_fd, vm_fd, api_fd] = sources.map(|fd| fd.unwrap_or(signals.as_fd()));
            let time_left = metrics_due.saturating_duration_since(Instant::now());
            let timeout = if instance.has_metrics() { Some(time_left) } else { None };
            let [has_booted, has_ended, has_request, has_signal] =
                wait_readable([timer_fd, vm_fd, api_fd, signals.as_fd()], timeout)
                    .map_err(cannot_wait)?;

            if has_booted && boot_timer.is_some() {
                self.log_boot_time();
            }
            if has_signal {
                return signals.next().map(Some).map_err(cannot_wait);
            }
            if has_ended {
                return Ok(None);
            }
            if has_request && let Err(error) = instance.serve_request(self) {
                let failure = fail("the process that serves the API has ended", error);
                if api.take().is_some_and(|api| api.has_made_forbidden_call()) {
                    return Err(Failure { status: FORBIDDEN_CALL, ..failure });
                }
                if vm.is_none() {
                    return Err(failure);
                }
                log::error!("{}; the guest runs on", failure.message);
            }
            if Instant::now() >= metrics_due {
                instance.flush_metrics_or_warn();
                metrics_due = Instant::now() + METRICS_INTERVAL;
            }
        }
    }

    fn log_boot_time(&mut self) {
        let Some(start) = self.boot_start.take() else { return };
        let now = Clocks::now();
        let real = now.real_us - start.real_us;
        let cpu = now.cpu_us - start.cpu_us;
        log::info!(
            "Guest-boot-time = {real:>6} us {} ms, {cpu:>6} CPU us {} CPU ms",
            real / 1000,
            cpu / 1000
        );
    }
}

impl Environment for Frontend<'_> {
    fn builder(&mut self, serial: Option<OwnedFd>) -> anyhow::Result<VmBuilder> {
        if self.flags.boot_timer {
            self.boot_start = Some(Clocks::now());
        }
        let transport = if self.flags.enable_pci { Transport::Pci } else { Transport::Mmio };
        let vm = Vm::builder().transport(transport).sandbox(self.flags.sandbox.level());
        let vm = vm.counting(self.flags.counters.into()).seccomp_filters(self.filters.clone());
        if let Some(serial) = serial {
            return Ok(vm.console_output(serial));
        }
        let stdin = match self.stdin.take() {
            Some(stdin) => stdin,
            None => Stdin::open(Purpose::Console, self.signals)?,
        };
        let (input, output) = self.stdin.insert(stdin).console()?;
        Ok(vm.console_input(input).console_output(output))
    }

    fn started(&mut self, vm: &Arc<Vm>, policy: Policy) -> anyhow::Result<()> {
        self.control = ControlSocket::bind_near(&self.flags.id);
        report::register_socket(self.control.as_ref(), self.signals);
        let role = if self.flags.no_api { Role::Frontend } else { Role::Manager };
        self.flags.sandbox.enter_as(role, policy, self.filters.clone())?;
        if let Some(socket) = &self.control {
            let vm = Arc::clone(vm);
            socket.serve(Arc::new(move || Some(vm.stats())))?;
        }
        Ok(())
    }
}

impl Clocks {
    fn now() -> Self {
        let read = |clock| {
            let time = Duration::try_from(clock_gettime(clock)).unwrap_or_default();
            time.as_micros().try_into().unwrap_or(0)
        };
        Self { real_us: read(ClockId::Monotonic), cpu_us: read(ClockId::ProcessCPUTime) }
    }
}

fn fail(what: impl Display, error: impl Into<anyhow::Error>) -> Failure {
    Failure { status: FAILED, message: format!("{what}: {:#}", error.into()) }
}
