//! Waits for the agent of a detached guest that has no COMMAND.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use turnstile::Vm;
use turnstile_sys::{Context, wait_readable};

use super::command::explain;
use super::process::RunError;
use super::watch::AbortReason;
use crate::emulate::boot_timeout;
use crate::failure::Failure;
use crate::signals::{Listener, Signals};
use crate::threads;

/// If the agent does not come, stops the VM, says why, and returns the exit status.
pub fn wait_for_agent(vm: &Arc<Vm>, signals: &Signals) -> Result<(), u8> {
    signals.listen(|signals| wait(vm, signals)).map_err(|error| {
        vm.stop();
        vm.wait();
        explain(error, "before it was up", false, vm)
    })
}

fn wait(vm: &Arc<Vm>, signals: &Listener) -> Result<(), RunError> {
    const WAIT: &str = "wait for the guest";
    let (done, is_waiting) = UnixStream::pair().context(WAIT).map_err(Failure::from)?;
    let vm = Arc::clone(vm);
    let waiter = move || {
        let _is_waiting = is_waiting;
        vm.wait_for_agent()
    };
    let waiter = threads::spawn("wait", waiter).map_err(Failure::from)?;
    let ready = wait_readable([done.as_fd(), signals.as_fd()], Some(boot_timeout()));
    match ready.context(WAIT).map_err(Failure::from)? {
        [true, _] => Ok(threads::join(waiter)?),
        [_, true] => {
            let signal = signals.next().context(WAIT).map_err(Failure::from)?;
            Err(AbortReason::Signal(signal).into())
        }
        _ => Err(AbortReason::SlowBoot.into()),
    }
}
