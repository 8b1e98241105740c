//! Processes of the host's that stand for a guest's for a moment.
//!
//! `docker top` and `nerdctl top` run the host's `ps`, and show the lines with the PIDs that the shim
//! has given. A guest's PIDs would select strangers.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, ensure};
use rustix::thread::{Uid, set_thread_uid};
use turnstile_sys::ChildGuard;

use crate::guest::protocol::ProcessEntry;

/// The user that a stand-in is to have. The variable takes the place of an argument, which `ps` would show.
pub const VARIABLE: &str = "TURNSTILE_STAND_IN_UID";

const LIFETIME: Duration = Duration::from_secs(10);

/// A guest must not fill the host's table of processes.
const MAX_STAND_INS: usize = 500;
const MAX_NAME_CHARS: usize = 512;

/// Returns the host's PIDs of stand-ins with the users and the commands of `processes`.
pub fn start(processes: &[ProcessEntry]) -> Result<Vec<u32>> {
    ensure!(processes.len() <= MAX_STAND_INS, "over {MAX_STAND_INS} processes cannot be listed");
    let (lifeline, keeper) = io::pipe()?;
    let (mut all_ready, ready) = io::pipe()?;
    let mut children = Vec::new();
    for ProcessEntry { uid, command, .. } in processes {
        let name = format!("{command:.MAX_NAME_CHARS$}").replace(char::is_control, "?");
        let mut command = Command::new("/proc/self/exe");
        command.arg0(name).env_clear().env(VARIABLE, uid.to_string()).current_dir("/");
        command.stdin(lifeline.try_clone()?).stdout(ready.try_clone()?).stderr(Stdio::null());
        children.push(ChildGuard::from(command.spawn()?));
    }
    drop(ready);
    all_ready.read_exact(&mut vec![0; children.len()])?;
    let pids = children.iter().map(|child| child.id()).collect();
    thread::Builder::new().spawn(move || {
        thread::sleep(LIFETIME);
        drop((keeper, children));
    })?;
    Ok(pids)
}

/// Does nothing, until the shim kills it or ends.
pub fn serve() -> Result<()> {
    // With a user that Linux does not take, the stand-in stays root's.
    let uid = env::var(VARIABLE)?.parse()?;
    if uid != u32::MAX {
        let _ = set_thread_uid(Uid::from_raw(uid));
    }
    rustix::io::write(io::stdout(), &[0])?;
    io::read_to_string(io::stdin())?;
    Ok(())
}
