//! Signals to containers' processes, and the end of them all when the VM is told to terminate.

use std::fs::{self, File};
use std::path::Path;
use std::sync::mpsc;
use std::{io, thread};

use anyhow::Result;
use turnstile_init::signals::kill;

use super::{CGROUPS, STOP_TIMEOUT};

/// Each process agent has a shared lock on this file until its work is done.
const AGENTS_LOCK: &str = "/run/process-agents.lock";

/// Signals the members of a cgroup and of those below it, which an init system in a container makes.
pub fn kill_cgroup(cgroup: &Path, signal: i32) -> Result<()> {
    for pid in fs::read_to_string(cgroup.join("cgroup.procs"))?.lines() {
        kill(pid.parse()?, signal)?;
    }
    kill_cgroups_below(cgroup, signal)
}

fn kill_cgroups_below(cgroup: &Path, signal: i32) -> Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let path = entry?.path();
        if path.is_dir() {
            // The cgroup may have just been removed, or hold only threads.
            let _ = kill_cgroup(&path, signal);
        }
    }
    Ok(())
}

/// Keeps [`terminate_all`] waiting for as long as the result lives.
pub fn register_process_agent() -> io::Result<File> {
    let file = File::create(AGENTS_LOCK)?;
    file.lock_shared()?;
    Ok(file)
}

/// Stops the containers as a service manager would. Returns when each process agent has synced
/// its container's files and sent its output.
pub fn terminate_all() -> Result<()> {
    let agents = File::create(AGENTS_LOCK)?;
    let (sender, finished) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(agents.lock()))?;
    kill_cgroups_below(CGROUPS.as_ref(), libc::SIGTERM)?;
    loop {
        match finished.recv_timeout(STOP_TIMEOUT) {
            Ok(locked) => return Ok(locked?),
            Err(_) => kill_cgroups_below(CGROUPS.as_ref(), libc::SIGKILL)?,
        }
    }
}
