//! Runs the work that goes on for as long as the guest does.

use std::ffi::CStr;
use std::thread;

use anyhow::Result;

use crate::sys::{self, Signals};

const STACK_BYTES: usize = 64 << 10;

/// Where such work runs.
#[derive(Clone, Copy)]
pub enum Place {
    /// A thread of PID 1, which ends all other processes and may go on afterwards.
    Thread,
    /// A process that outlasts the `exec` of an init.
    Process,
}

/// A process gets `name`.
pub fn spawn(place: Place, name: &CStr, work: impl FnOnce() + Send + 'static) -> Result<()> {
    match place {
        Place::Thread => {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            // A thread that took SIGCHLD would hide it from the agent.
            Signals::blocked_during(|| builder.spawn(work))??;
        }
        Place::Process => {
            sys::fork(|| {
                // Away from the console's signals.
                rustix::process::setsid()?;
                rustix::thread::set_name(name)?;
                work();
                sys::exit(0)
            })?;
        }
    }
    Ok(())
}
