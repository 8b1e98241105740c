//! Takes the place of an init: runs a shell on the console until something asks the guest to end.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, WaitOptions, ioctl_tiocsctty, setsid, waitpid};
use turnstile_init::signals::{self, SignalFd};

use crate::button::Button;
use crate::console::best_effort;
use crate::power::End;
use crate::sys::{self, PATH};
use crate::{children, mounts, remount};

const SHELL: &str = "/bin/sh";

/// Returns once every other process has gone.
///
/// `poweroff -f` goes straight to the kernel, and would leave the disks dirty. So the shell runs in
/// a PID namespace, where that call only kills the namespace and tells its parent (reboot(2)).
pub fn run(button: Option<Button>, kill_timeout: Duration) -> Result<End> {
    if sys::unshare_pids().is_err() {
        return supervise(button, kill_timeout);
    }
    let supervisor = sys::fork(|| {
        best_effort(mounts::mount_pseudo("proc", "/proc"));
        supervise(button, kill_timeout)?.request()
    })?;
    let ended = retry_on_intr(|| waitpid(Some(supervisor), WaitOptions::empty()))?;
    // This uncovers PID 1's own /proc. It fails only if the mount above has failed.
    let _ = unmount("/proc", UnmountFlags::DETACH);
    match ended.and_then(|(_, status)| status.terminating_signal()) {
        Some(libc::SIGINT) => Ok(End::PowerOff),
        Some(libc::SIGHUP) => Ok(End::Reboot),
        _ => {
            remount::make_read_only(&remount::writable_disks());
            bail!("the guest cannot go on without its shell")
        }
    }
}

fn supervise(button: Option<Button>, kill_timeout: Duration) -> Result<End> {
    // BusyBox's `halt`, `poweroff` and `reboot` send the last three, in that order.
    let signals = SignalFd::catch(&[libc::SIGCHLD, libc::SIGUSR1, libc::SIGUSR2, libc::SIGTERM])?;
    let shell = spawn_shell()?;
    let end = loop {
        let mut sources = vec![PollFd::new(&signals, PollFlags::IN)];
        if let Some(button) = &button {
            sources.push(PollFd::new(button, PollFlags::IN));
        }
        retry_on_intr(|| poll(&mut sources, None))?;
        if !sources[0].revents().is_empty() {
            match signals.next()? {
                libc::SIGCHLD if children::reap().iter().all(|exit| exit.pid != shell) => {}
                libc::SIGTERM => break End::Reboot,
                _ => break End::PowerOff,
            }
        } else if let Some(button) = &button
            && button.next_is_press()?
        {
            break End::PowerOff;
        }
    };
    children::signal(children::EVERY_PROCESS, libc::SIGTERM);
    children::finish_all(Instant::now(), kill_timeout, &[shell], drop);
    Ok(end)
}

fn spawn_shell() -> Result<Pid> {
    let home = if Path::new("/root").is_dir() { "/root" } else { "/" };
    let mut command = Command::new(SHELL);
    // The dash makes it a login shell.
    command.arg0("-sh").env("PATH", PATH).env("HOME", home).current_dir(home);
    let take_console = || {
        setsid()?;
        // Job control needs this, but a shell without it is better than none.
        let _ = ioctl_tiocsctty(rustix::stdio::stdin());
        signals::unblock_all();
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    let shell = unsafe { command.pre_exec(take_console) }.spawn();
    let shell = shell.context(format!("the root image has no init, and cannot run {SHELL}"))?;
    Ok(Pid::from_child(&shell))
}
