//! The scheduling policy of the calling thread. Its children and new threads get the normal one.

use std::io;

/// Has the thread preempt all normal ones as soon as it wakes.
pub fn run_first() -> io::Result<()> {
    set(libc::SCHED_FIFO, 1)
}

/// Has all normal threads preempt this one as soon as they wake.
pub fn run_last() -> io::Result<()> {
    set(libc::SCHED_IDLE, 0)
}

fn set(policy: i32, sched_priority: i32) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority };
    let policy = policy | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the call only reads the parameters.
    match unsafe { libc::sched_setscheduler(0, policy, &raw const parameters) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
