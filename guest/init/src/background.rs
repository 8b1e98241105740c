//! Runs work beside PID 1's main thread.

use std::ffi::CStr;
use std::{io, thread};

use anyhow::Result;
use turnstile_init::signals;

use crate::sys;

const STACK_BYTES: usize = 64 << 10;

/// Where work runs that goes on for as long as the guest does.
#[derive(Clone, Copy)]
pub enum Place {
    /// A thread of PID 1, which ends all other processes and may go on afterwards.
    Thread,
    /// A process that outlasts the `exec` of an init.
    Process,
}

/// Starts `work`. Only a process gets `name`.
pub fn spawn(place: Place, name: &CStr, work: impl FnOnce() + Send + 'static) -> Result<()> {
    match place {
        Place::Thread => spawn_thread(work)?,
        Place::Process => {
            sys::fork(|| {
                // A new session is out of reach of the console's signals.
                rustix::process::setsid()?;
                rustix::thread::set_name(name)?;
                work();
                sys::exit(0)
            })?;
        }
    }
    Ok(())
}

/// Starts a thread that takes no signals. One that took SIGCHLD would hide it from the agent.
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = thread::Builder::new().stack_size(STACK_BYTES);
    signals::blocked_during(|| builder.spawn(work))?;
    Ok(())
}
