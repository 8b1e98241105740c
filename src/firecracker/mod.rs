//! Runs a VM as Firecracker would. `docs/firecracker.md` lists what differs.

mod api;
mod flags;

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use api::Api;
use clap::Parser;
pub use flags::Flags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::time::{ClockId, clock_gettime};
use turnstile::{End, Transport, Vm, VmBuilder};
use turnstile_api::control::ControlSocket;
use turnstile_api::firecracker::{Action, Instance, Level, Metrics, Surroundings};

use crate::failure::Failure;
use crate::run::Shutdown;
use crate::signals::{Listener, Signals};
use crate::terminal::{self, RawMode};

// Firecracker's exit statuses.
const FAILED: u8 = 1;
const FORBIDDEN_CALL: u8 = 148;
const BAD_FLAGS: u8 = 153;

const METRICS_INTERVAL: Duration = Duration::from_mins(1);

/// For the answer to a request that has ended the VM, or has started one that ends at once.
const LAST_ANSWER: Duration = Duration::from_millis(20);

/// This process's part of a run.
struct Process<'a> {
    flags: &'a Flags,
    signals: &'a Signals,
    /// Kept after a start that fails, since there is one keyboard.
    console: Option<(OwnedFd, Option<RawMode>)>,
    control: Option<ControlSocket>,
    /// The clock and the CPU time at the start, until the guest has said that it has booted.
    boot_began: Option<[u64; 2]>,
}

/// Returns the exit status.
pub fn run(words: &[OsString]) -> Result<u8, Failure> {
    let flags = match Flags::try_parse_from(words) {
        Ok(flags) => flags,
        Err(error) => {
            let _ = error.print();
            return Ok(if error.use_stderr() { BAD_FLAGS } else { 0 });
        }
    };
    crate::run::lift_limits();
    flags.sandbox.prepare(FORBIDDEN_CALL)?;
    let signals =
        Signals::take_over().map_err(|error| fail(FAILED, "cannot take signals", error))?;
    let serve = || Api::serve(&flags.api_sock, flags.http_api_max_payload_size);
    let api = (!flags.no_api).then(serve).transpose();
    let api = api.map_err(|error| fail(FAILED, flags.api_sock.display(), error))?;

    let [now, used] = clocks();
    let cpu = flags
        .start_time_cpu_us
        .map(|it| used.saturating_sub(it).saturating_add(flags.parent_cpu_time_us.unwrap_or(0)));
    let mut instance =
        Instance::new(&flags.id, [flags.start_time_us.map(|it| now.saturating_sub(it)), cpu]);
    let mut process = Process {
        flags: &flags,
        signals: &signals,
        console: None,
        control: None,
        boot_began: None,
    };
    process.configure(&mut instance)?;
    let signal = signals.listen(|signals| process.attend(&mut instance, api.as_ref(), signals));
    let mut signal = signal.map_err(|error| fail(FAILED, "cannot wait", error))?;

    instance.vm().filter(|_| signal.is_some()).inspect(|vm| vm.stop());
    let end = instance.vm().map_or(End::Stopped, |vm| vm.wait());
    if signal.is_none()
        && let Some(vm) = instance.vm()
    {
        // As in Firecracker, a signal ends the process at once.
        let flush = |signals: &Listener| {
            let mut shutdown = Shutdown::new(signals, Duration::ZERO);
            shutdown.flush_vsock(vm).map(|()| shutdown.signal())
        };
        signal = signals.listen(flush).map_err(|error| fail(FAILED, "cannot wait", error))?;
    }
    flush_metrics(&mut instance);
    // Firecracker cannot tell a panic from the reboot that follows it.
    let (level, status) = match (&end, signal) {
        (_, Some(signal)) => (Level::Info, 128 + signal),
        (End::PowerOff | End::Reboot, _) => (Level::Info, 0),
        (End::Panic, _) => (Level::Error, 0),
        _ => (Level::Error, FAILED),
    };
    instance.log.say(level, end);
    Ok(status)
}

impl Process<'_> {
    /// By the flags, and by the file.
    fn configure(&mut self, instance: &mut Instance) -> Result<(), Failure> {
        let metrics = self.flags.metrics_path.clone().map(|metrics_path| Metrics { metrics_path });
        for action in metrics
            .map(Action::set_metrics)
            .into_iter()
            .chain([Action::set_logger(self.flags.logger())])
        {
            instance.perform(action, self).map_err(|error| fail(FAILED, "cannot open", error))?;
        }
        let Some(file) = &self.flags.config_file else { return Ok(()) };
        let mut start = || {
            Action::of_file(&fs::read(file)?)?
                .into_iter()
                .try_for_each(|it| instance.perform(it, self).map(drop))
        };
        start().map_err(|error| fail(FAILED, format!("--config-file {}", file.display()), error))
    }

    /// Serves the API until the VM has ended, or returns the signal that has come first.
    fn attend(
        &mut self,
        instance: &mut Instance,
        api: Option<&Api>,
        signals: &Listener,
    ) -> io::Result<Option<u8>> {
        let (mut metrics_due, mut answered) = (Instant::now() + METRICS_INTERVAL, None::<Instant>);
        loop {
            let vm = instance.vm().cloned();
            let timer = vm.as_ref().filter(|_| self.boot_began.is_some()).map(|vm| vm.boot_timer());
            let sources =
                [Some(signals.as_fd()), vm.as_ref().map(|vm| vm.as_fd()), timer, api.map(Api::fd)];
            let [has_signal, has_ended, has_booted, _] =
                wait(sources, instance.has_metrics().then_some(metrics_due))?;
            if let Some(began) = self.boot_began.take_if(|_| has_booted) {
                let [real, cpu] = [0, 1].map(|clock| clocks()[clock] - began[clock]);
                let (real_ms, cpu_ms) = (real / 1000, cpu / 1000);
                let text = format!(
                    "Guest-boot-time = {real:>6} us {real_ms} ms, {cpu:>6} CPU us {cpu_ms} CPU ms"
                );
                instance.log.say(Level::Info, text);
            }
            if has_signal {
                return signals.next().map(Some);
            } else if has_ended {
                answered.inspect(|it| thread::sleep(LAST_ANSWER.saturating_sub(it.elapsed())));
                return Ok(None);
            }
            for (action, reply) in
                api.inspect(|it| it.take_note()).iter().flat_map(|it| it.requests.try_iter())
            {
                let outcome = instance.perform(action, self);
                if let Err(error) = &outcome {
                    instance.log.say(Level::Info, format!("a request has failed: {error:#}"));
                }
                answered = reply.send(outcome).ok().map(|()| Instant::now());
            }
            if Instant::now() >= metrics_due {
                flush_metrics(instance);
                metrics_due = Instant::now() + METRICS_INTERVAL;
            }
        }
    }
}

impl Surroundings for Process<'_> {
    fn builder(&mut self, serial: Option<OwnedFd>) -> anyhow::Result<VmBuilder> {
        self.boot_began = self.flags.boot_timer.then(clocks);
        let transport = if self.flags.enable_pci { Transport::Pci } else { Transport::Mmio };
        let vm = Vm::builder().transport(transport).sandbox(self.flags.sandbox.level());
        if let Some(serial) = serial {
            return Ok(vm.console_output(serial));
        }
        let console = self
            .console
            .take()
            .map_or_else(|| terminal::input(terminal::Use::Console, self.signals), Ok)?;
        let input = self.console.insert(console).0.try_clone()?;
        Ok(vm.console_input(input).console_output(io::stdout().as_fd().try_clone_to_owned()?))
    }

    fn started(&mut self, vm: &Arc<Vm>) -> anyhow::Result<()> {
        self.control = ControlSocket::bind_near(&self.flags.id);
        self.control.iter().for_each(|socket| self.signals.before_forced_exit(socket.remover()));
        crate::report::warn_if_misplaced(self.control.as_ref());
        let sandbox = self.flags.sandbox;
        let entered = if self.flags.no_api {
            sandbox.enter()
        } else {
            sandbox.enter_to_change_images(&self.flags.drive_dirs())
        };
        entered.map_err(|failure| anyhow::anyhow!(failure.message))?;
        let vm = Arc::clone(vm);
        let source = Arc::new(move || Some(vm.stats()));
        Ok(self.control.iter().try_for_each(|socket| socket.serve(source.clone()))?)
    }
}

/// Which of them are readable.
fn wait<const N: usize>(
    sources: [Option<BorrowedFd<'_>>; N],
    deadline: Option<Instant>,
) -> io::Result<[bool; N]> {
    let mut polled: Vec<_> =
        sources.iter().flatten().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    let left = deadline
        .and_then(|it| Timespec::try_from(it.saturating_duration_since(Instant::now())).ok());
    retry_on_intr(|| poll(&mut polled, left.as_ref()))?;
    let mut ready = polled.iter().map(|it| !it.revents().is_empty());
    Ok(sources.map(|source| source.is_some() && ready.next() == Some(true)))
}

fn flush_metrics(instance: &mut Instance) {
    if let Err(error) = instance.flush_metrics() {
        instance.log.say(Level::Warn, format!("{error:#}"));
    }
}

/// The monotonic one and this process's CPU time, in microseconds.
fn clocks() -> [u64; 2] {
    let read = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_micros();
    [ClockId::Monotonic, ClockId::ProcessCPUTime].map(|clock| read(clock).try_into().unwrap_or(0))
}

fn fail(status: u8, what: impl std::fmt::Display, error: impl Into<anyhow::Error>) -> Failure {
    Failure { status, message: format!("{what}: {:#}", error.into()) }
}
