//! Reaps processes, and ends them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{io, iter, mem, thread};

use anyhow::{Context, anyhow};
use rustix::process::Pid;
use turnstile_init::signals;

use crate::{console, sys};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// For kill(2), every process but this one.
pub const EVERY_PROCESS: i32 = -1;

/// A child that has ended.
pub struct Exit {
    pub pid: Pid,
    pub status: ExitStatus,
    /// The largest resident set of the child, or of any descendant that was waited for.
    pub peak_memory_bytes: u64,
}

/// Collects the children that have ended, orphans included.
pub fn reap() -> Vec<Exit> {
    iter::from_fn(|| try_wait().ok()?).collect()
}

/// Follows a SIGTERM to [`EVERY_PROCESS`] at `start`. Returns once they have all gone or cannot be
/// killed, and tells `ended` of each child.
///
/// Only `on_terminals` get SIGHUP, since an interactive shell ignores SIGTERM. SIGHUP would kill
/// any other process that is writing its data on SIGTERM.
pub fn finish_all(
    start: Instant,
    kill_timeout: Duration,
    on_terminals: &[Pid],
    mut ended: impl FnMut(Exit),
) {
    for leader in on_terminals {
        signal(leader.as_raw_nonzero().get(), libc::SIGHUP);
    }
    // A stopped job acts on nothing until it continues.
    signal(EVERY_PROCESS, libc::SIGCONT);
    let mut has_killed = false;
    loop {
        match try_wait() {
            Ok(Some(exit)) => ended(exit),
            Ok(None) if start.elapsed() < kill_timeout => thread::sleep(POLL_INTERVAL),
            // A process that waits for a lock of the host's on a share outlives SIGKILL.
            Ok(None) if has_killed && start.elapsed() > kill_timeout + kill_timeout / 4 => {
                // A PID namespace cannot end before it does, so the last sync may never come.
                rustix::fs::sync();
                break;
            }
            Ok(None) => {
                signal(EVERY_PROCESS, libc::SIGKILL);
                has_killed = true;
                thread::sleep(POLL_INTERVAL);
            }
            // There is no child left.
            Err(_) => break,
        }
    }
    if has_killed {
        let seconds = kill_timeout.as_secs_f32();
        console::warn(&anyhow!(
            "killed what still ran {seconds:.1} s after SIGTERM; --stop-timeout allows more"
        ));
    }
}

/// Sends a signal, and logs a failure.
pub fn signal(target: i32, number: i32) {
    console::best_effort(signals::kill(target, number).context("cannot send a signal"));
}

fn try_wait() -> io::Result<Option<Exit>> {
    let mut status = 0;
    // SAFETY: the struct holds only integers.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: the call writes one status and one `rusage`.
    let pid =
        sys::check(unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage) })?;
    Ok(Pid::from_raw(pid).map(|pid| Exit {
        pid,
        status: ExitStatus::from_raw(status),
        peak_memory_bytes: usage.ru_maxrss.unsigned_abs() << 10,
    }))
}
