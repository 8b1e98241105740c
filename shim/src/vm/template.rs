//! Makes a template, in a process that ends with that.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use turnstile_init::signals::SignalFd;
use turnstile_sys::{frame, wait_readable};
use turnstile_vmm::{SnapshotOptions, Vm, VmBuilder, VmConfig};

use super::protocol::TemplateRequest;
use crate::guest::protocol::Role;
use crate::{guest, logging};

/// Gives up if the shim hangs up, or at a signal.
pub fn save(request: TemplateRequest, shim: &UnixStream, signals: &SignalFd) -> Result<()> {
    let config: VmConfig = serde_json::from_str(&request.config)?;
    let vm = VmBuilder::from(config).start()?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            // Whatever ends the wait, the VM has no further use.
            let _ = wait_readable([shim.as_fd(), signals.as_fd()], None);
            vm.stop();
        })?;
        let saved = prepare_and_save(&vm, request);
        shim.shutdown(Shutdown::Read)?;
        saved.with_context(|| {
            format!("cannot make a template{}", logging::quote_guest(&vm.console_tail()))
        })
    })
}

fn prepare_and_save(vm: &Vm, request: TemplateRequest) -> Result<()> {
    let process = vm.spawn(&guest::command())?;
    let input = process.stdin.as_ref().context("the agent takes no input")?;
    frame::send(input, &Role::MoveToMemory(request.programs))?;
    let errors = io::read_to_string(process.stderr.as_ref().context("the agent has no stderr")?)?;
    ensure!(process.wait()?.success(), "{}", errors.trim_end());
    Ok(vm.snapshot_with(request.snapshot, SnapshotOptions::default().stop(true))?)
}
