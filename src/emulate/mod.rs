//! `--emulate`: runs this same command on an emulated host, where this host's KVM will not do.
//!
//! The process here checks the flags, holds the image locks, keeps the terminal and reports the
//! statistics. A copy of it on the emulated host runs the VM.

mod choice;
mod nets;
mod relocation;
mod shares;
mod side_channel;

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;

use turnstile::{Prepared, Sandbox};
use turnstile_emulator::{Confinement, Emulator, Installation, Remote, SignalKind};

use crate::args::VmArgs;
use crate::failure::{self, Failure};
use crate::report::StatsSource;
use crate::run::Input;
use crate::say;
use crate::signals::{Listener, RepeatedSignals, Signals};

pub use choice::{Cause, Emulate, is_due, kvm_access_fix};
pub use relocation::{adapt_if_relocated, refuse_sockets, root_is_directory};
pub use side_channel::Outer;

/// Runs `vm` on the emulated host, and returns the exit status.
pub fn run(
    args: &VmArgs,
    vm: &Prepared,
    cause: &Cause,
    input: Input,
    signals: &Signals,
    follow: impl FnOnce(&StatsSource) -> Result<(), Failure>,
) -> Result<u8, Failure> {
    let installation = Installation::find().map_err(|error| match cause {
        Cause::Request => Failure::host("emulate a host", error),
        Cause::Shortfall(why) => Failure::host(&format!("emulate a host instead ({why})"), error),
    })?;
    let loads_plugin = installation.abilities().loads_plugin;
    let mut emulator = Emulator::new(installation);
    emulator.confinement(match args.sandbox.level() {
        Sandbox::Off => Confinement::None,
        Sandbox::WithoutSeccomp => Confinement::WithoutSeccomp,
        _ => Confinement::Full,
    });
    emulator.args(env::args_os().skip(1)).stdin(input.bytes);
    let servers = relocation::send(args, vm, &mut emulator)?;
    follow(
        &side_channel::relay(&mut emulator, input.sizes)
            .map_err(|error| Failure::host("relay the statistics", error))?,
    )?;
    if let Cause::Shortfall(why) = cause {
        say!("using a slow, emulated host: {why}");
    }
    if !loads_plugin {
        say!("warning: this QEMU can crash a Linux guest; `turnstile doctor` says which do not");
    }
    let status = signals.listen(|signals| {
        let remote = relay(signals.clone(), args.command.is_given())?;
        shares::watch(&servers, &remote)?;
        Ok::<_, Failure>(emulator.run(remote.stop_timeout(args.stop_timeout)))
    })?;
    status
        .map(explain)
        .map_err(|error| Failure { status: failure::HOST_FAILED, message: error.to_string() })
}

fn relay(signals: Listener, has_command: bool) -> Result<Remote, Failure> {
    let remote = Remote::new();
    let send = remote.signaller();
    let forward = move || {
        let (mut repeated_signals, mut requests_to_end) = (RepeatedSignals::default(), 0);
        while let Ok(signal) = signals.next() {
            let is_request = !has_command || repeated_signals.is_shown_by(signal);
            requests_to_end += u32::from(is_request);
            let urgency = match requests_to_end {
                0 => SignalKind::Ordinary,
                // The copy acts on two. The next is the way out of an emulated host that hangs.
                1 | 2 => SignalKind::Stop,
                _ => SignalKind::PowerOff,
            };
            send(signal.into(), urgency);
        }
    };
    let spawned = thread::Builder::new().name("relay".into()).spawn(forward);
    spawned.map(|_| remote).map_err(|error| Failure::host("start a thread", error))
}

/// The copy has spoken for itself, unless a signal killed it.
fn explain(status: ExitStatus) -> u8 {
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
