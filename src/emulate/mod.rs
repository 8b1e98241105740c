//! `--emulate`: runs the VM on an emulated host, where this host's KVM will not do.
//!
//! The outer process checks the flags, holds the image locks, keeps the terminal and reports the
//! statistics. It sends a [`Job`] to the inner process, the same executable on the emulated host,
//! which runs the VM.
//!
//! The emulated host has no network of its own and no view of this host's files. It gets this
//! executable, a few modules, and what the flags name:
//!
//! - The kernel and the initrd are copied in.
//! - Disks and pmem become block devices. A completed write has reached this host, and a flush
//!   reaches its `fdatasync`. An error of this host arrives only as `EIO`.
//! - Directories are served by a confined server, mounted there, and shared again.
//! - Taps, the user network, vsock connections, streams and signals are relayed.
//!
//! A flag that holds a plain value needs no work here. A device that names a file, a socket or a
//! tap lists it in `VmConfig::host_resources`, and `job.rs` relays or refuses each kind.

mod choice;
mod dialer;
mod disks;
mod job;
mod nets;
mod shares;
mod side_channel;
mod stager;
mod staging;

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use turnstile::{Prepared, RelayedWorkingSet, Sandbox};
use turnstile_api::control::StatsSource;
use turnstile_emulator::{Confinement, Emulator, Installation, RunHandle, SignalKind};
use turnstile_fsd::{Options, Server};
use turnstile_sys::Context;
use turnstile_sys::threads::Threads;

use crate::args::{HugePages, VmArgs};
use crate::control::Backend;
use crate::failure::{self, Failure};
use crate::output::say;
use crate::signals::{Listener, RepeatedSignals, Signals};
use crate::terminal::Sizes;
use crate::threads;

pub use choice::{Choice, boot_timeout, choose_host, kvm_access_fix, refuse_servers_early};
pub use dialer::Dialer;
use job::Helpers;
pub use job::Job;
use side_channel::Inner;
pub use side_channel::Outer;
pub use stager::Stager;
use staging::Staging;

/// What the outer process passes to the inner one, and hears from it, while the VM runs.
pub struct Relays {
    pub input: OwnedFd,
    pub sizes: Option<Sizes>,
    /// Called once a detached VM is up.
    pub on_up: Box<dyn FnOnce() + Send>,
}

/// An emulated host that has been given a VM, and is ready to boot.
pub struct EmulatedVm {
    emulator: Emulator,
    helpers: Helpers,
    staging: Option<Arc<Staging>>,
    working_set: Option<RelayedWorkingSet>,
    inner: Arc<Inner>,
    has_command: bool,
    stop_timeout: Duration,
}

impl EmulatedVm {
    pub fn new(
        args: &VmArgs,
        vm: &mut Prepared,
        fallback_reason: Option<String>,
        relays: Relays,
    ) -> Result<Self, Failure> {
        let installation = Installation::find().map_err(|error| match &fallback_reason {
            Some(why) => Failure::host(&format!("emulate a host instead ({why})"), error),
            None => Failure::host("emulate a host", error),
        })?;
        let loads_plugin = installation.qemu.loads_plugin;
        let confinement = match args.run.sandbox.level() {
            Sandbox::Off => Confinement::None,
            Sandbox::WithoutSeccomp => Confinement::WithoutSeccomp,
            _ => Confinement::Full,
        };
        let mut emulator = Emulator::new(installation, confinement, 1, args.memory_mib << 20);
        emulator.stdin(relays.input).stop_timeout(args.run.stop_timeout);
        if let HugePages::Hugetlb = args.huge_pages {
            emulator.kernel_parameter(format!("hugepages={}", args.memory_mib / 2));
        }
        let mut servers = Vec::new();
        let mut working_set = None;
        // A VM that is never saved can do without the directory.
        let staging = match export_staging(&mut emulator) {
            Ok((staging, server)) => {
                servers.push(server);
                working_set =
                    vm.relay_working_set(&staging.path()).context("copy the working set")?;
                Ok(Arc::new(staging))
            }
            Err(failure) => Err(failure.message),
        };
        let mut helpers = Job::send(args, vm, staging.is_ok(), &mut emulator)?;
        helpers.servers.extend(servers);
        let inner = Inner::connect(&mut emulator, staging.clone(), relays.sizes, relays.on_up)
            .context("reach the emulated host")?;
        if let Some((listener, vsock)) = vm.vsock_listener().zip(vm.config().virtio.vsock.as_ref())
        {
            inner.relay_vsock(listener, vsock.path()).context("relay --vsock")?;
        }

        if let Some(why) = fallback_reason {
            say!("using a slow, emulated host: {why}");
        }
        if !loads_plugin {
            log::warn!("this QEMU can crash a Linux guest; `turnstile doctor` says which do not");
        }
        Ok(Self {
            emulator,
            helpers,
            staging: staging.ok(),
            working_set,
            inner,
            has_command: args.run.command.is_given(),
            stop_timeout: args.run.stop_timeout,
        })
    }

    /// A source that asks the inner process, and waits for it to have started the VM.
    pub fn stats_source(&self) -> StatsSource {
        let inner = Arc::clone(&self.inner);
        Arc::new(move || inner.stats())
    }

    pub fn backend(&self) -> Arc<dyn Backend> {
        Arc::clone(&self.inner) as _
    }

    /// Boots the emulated host, waits for the inner process to end, and returns the exit status.
    pub fn run(self, signals: &Signals) -> Result<u8, Failure> {
        let handle = self.emulator.handle();
        shares::watch(&self.helpers.servers, &handle)?;
        if let Some(network) = &self.helpers.network {
            let run = handle.clone();
            let report = move || run.abort("the helper of --net user has ended".into());
            network.on_failure(&Threads::default(), report).context("start a thread")?;
        }
        let status = signals.listen(|signals| {
            let signals = signals.clone();
            threads::spawn("relay", move || relay_signals(&signals, &handle, self.has_command))?;
            match self.emulator.run() {
                Ok(status) => Ok(exit_status(status)),
                Err(error) => {
                    Err(Failure { status: failure::HOST_FAILED, message: error.to_string() })
                }
            }
        });
        if let Some(Err(error)) = self.working_set.map(RelayedWorkingSet::collect) {
            log::debug!("the working set is not recorded: {error}");
        }
        if let Some(staging) = &self.staging {
            staging.remove();
        }
        let status = status?;
        self.inner.flush_vsock(self.stop_timeout).map(|()| status)
    }
}

fn export_staging(emulator: &mut Emulator) -> Result<(Staging, Server), Failure> {
    // A file server needs QEMU's memory in a file, which the limit might refuse.
    if getrlimit(Resource::Fsize).current.is_some() {
        return Err(Failure::configuration("it was started under `ulimit -f`"));
    }
    let staging = Staging::create().context("make a staging directory")?;
    let server = shares::export(staging::TAG, &mut Options::new(staging.path()), emulator)?;
    Ok((staging, server))
}

fn relay_signals(signals: &Listener, run: &RunHandle, has_command: bool) {
    let mut repeated_signals = RepeatedSignals::default();
    let mut requests_to_end = 0;
    while let Ok(signal) = signals.next() {
        if !has_command || repeated_signals.count(signal) {
            requests_to_end += 1;
        }
        let kind = match requests_to_end {
            0 => SignalKind::Ordinary,
            // The inner process acts on two requests. A third ends an emulated host that hangs.
            1 | 2 => SignalKind::Stop,
            _ => SignalKind::PowerOff,
        };
        run.signal(signal.into(), kind);
    }
}

/// The inner process has printed its own errors, unless a signal killed it.
fn exit_status(status: ExitStatus) -> u8 {
    let code = match status.signal() {
        None => status.code(),
        Some(signal) if Signals::is_taken(signal) => {
            say!("the VM was stopped before the guest had started");
            Some(128 + signal)
        }
        Some(_) => {
            say!("Turnstile died on the emulated host, by {status}");
            None
        }
    };
    code.and_then(|code| code.try_into().ok()).unwrap_or(failure::HOST_FAILED)
}
