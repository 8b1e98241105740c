//! `--emulate`: runs the VM on an emulated host, where this host's KVM will not do.
//!
//! The outer process checks the flags, holds the image locks, keeps the terminal and reports the
//! statistics. It sends a [`Job`] to the inner process, the same executable on the emulated host,
//! which runs the VM.

mod choice;
mod disks;
mod job;
mod nets;
mod shares;
mod side_channel;

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use turnstile::{Prepared, Sandbox};
use turnstile_api::control::StatsSource;
use turnstile_emulator::{Confinement, Emulator, Installation, RunHandle, SignalKind};
use turnstile_fsd::Server;
use turnstile_sys::Context;

use crate::args::{HugePages, VmArgs};
use crate::failure::{self, Failure};
use crate::output::say;
use crate::signals::{Listener, RepeatedSignals, Signals};
use crate::terminal::Sizes;
use crate::threads;

pub use choice::{Choice, choose_host, kvm_access_fix, refuse_servers_early};
pub use job::Job;
pub use side_channel::Outer;

/// An emulated host that has been given a VM, and is ready to boot.
pub struct EmulatedVm {
    emulator: Emulator,
    /// The servers of the VM's shares, which must outlive the run.
    servers: Vec<Server>,
    stats: StatsSource,
    has_command: bool,
}

impl EmulatedVm {
    pub fn new(
        args: &VmArgs,
        vm: &Prepared,
        fallback_reason: Option<String>,
        input: OwnedFd,
        sizes: Option<Sizes>,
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
        emulator.stdin(input).stop_timeout(args.run.stop_timeout);
        if let HugePages::Hugetlb = args.huge_pages {
            emulator.kernel_parameter(format!("hugepages={}", args.memory_mib / 2));
        }
        let servers = Job::send(args, vm, &mut emulator)?;
        let stats = side_channel::connect(&mut emulator, sizes).context("relay the statistics")?;

        if let Some(why) = fallback_reason {
            say!("using a slow, emulated host: {why}");
        }
        if !loads_plugin {
            log::warn!("this QEMU can crash a Linux guest; `turnstile doctor` says which do not");
        }
        Ok(Self { emulator, servers, stats, has_command: args.run.command.is_given() })
    }

    /// A source that asks the inner process, and waits for it to have started the VM.
    pub fn stats_source(&self) -> StatsSource {
        Arc::clone(&self.stats)
    }

    /// Boots the emulated host, waits for the inner process to end, and returns the exit status.
    pub fn run(self, signals: &Signals) -> Result<u8, Failure> {
        let handle = self.emulator.handle();
        shares::watch(&self.servers, &handle)?;
        signals.listen(|signals| {
            let signals = signals.clone();
            threads::spawn("relay", move || relay_signals(&signals, &handle, self.has_command))?;
            match self.emulator.run() {
                Ok(status) => Ok(exit_status(status)),
                Err(error) => {
                    Err(Failure { status: failure::HOST_FAILED, message: error.to_string() })
                }
            }
        })
    }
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
