//! When and how the VM's process ends.
//!
//! containerd takes that process for each task's process, and a host that shuts down sends it
//! SIGTERM. The containers then get the chance to finish that they would have had under runc.

use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use turnstile_init::signals::SignalFd;
use turnstile_sys::frame;
use turnstile_vmm::Vm;

use crate::guest::protocol::Role;
use crate::guest::{self, STOP_TIMEOUT};

/// The signals that ask for the end.
pub const SIGNALS: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// The time for the containers to end and the guest to write their data. systemd waits as long.
const SHUTDOWN_TIMEOUT: Duration = STOP_TIMEOUT.saturating_mul(3);

/// Returns once the VM has ended or been stopped. A hang-up of the shim's stops it at once, and so
/// does a second signal.
pub fn supervise(signals: &SignalFd, vm: &Vm, shim: &UnixStream) -> io::Result<()> {
    thread::scope(|scope| {
        let supervise = || {
            if wait(signals, vm, shim, None)? {
                thread::Builder::new().spawn_scoped(scope, || shut_down(vm))?;
                let timeout = SHUTDOWN_TIMEOUT.try_into().map_err(io::Error::other)?;
                wait(signals, vm, shim, Some(&timeout))?;
            }
            Ok(())
        };
        let outcome = supervise();
        vm.stop();
        outcome
    })
}

/// Waits for a signal, for the VM's end or for the shim's. Returns whether it was a signal.
fn wait(
    signals: &SignalFd,
    vm: &Vm,
    shim: &UnixStream,
    timeout: Option<&Timespec>,
) -> io::Result<bool> {
    let mut sources = [
        PollFd::new(signals, PollFlags::IN),
        PollFd::new(vm, PollFlags::IN),
        PollFd::new(shim, PollFlags::RDHUP),
    ];
    retry_on_intr(|| poll(&mut sources, timeout))?;
    if sources[0].revents().is_empty() {
        return Ok(false);
    }
    signals.next()?;
    Ok(true)
}

fn shut_down(vm: &Vm) {
    log::warn!("the VM's process got a signal to terminate, and stops its containers");
    // If containerd has deleted them all meanwhile, the VM has been stopped.
    if let Err(error) = terminate_containers(vm)
        && vm.try_wait().is_none()
    {
        log::warn!("cannot stop the containers: {error:#}");
    }
    vm.press_power_button();
}

fn terminate_containers(vm: &Vm) -> Result<()> {
    let process = vm.spawn(&guest::command())?;
    frame::send(process.stdin.as_ref().context("the agent takes no input")?, &Role::Shutdown)?;
    process.wait()?;
    Ok(())
}
