//! When and how the VM's process ends.
//!
//! containerd takes it for each task's process, and a host that shuts down sends it SIGTERM. The
//! containers then get the chance to finish that they would have had under runc.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use turnstile_vmm::Vm;

use crate::guest::{self, Part, STOP_TIMEOUT};
use crate::rpc;

/// For the containers to end, and then for the guest to write their data. As long as systemd waits.
const SHUTDOWN_TIMEOUT: Duration = STOP_TIMEOUT.saturating_mul(3);

/// SIGTERM, SIGINT and SIGHUP, as a signalfd(2).
pub struct TerminationSignals(File);

impl TerminationSignals {
    /// Must come before the process has a second thread.
    pub fn catch() -> io::Result<Self> {
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set, which the other calls take.
        let fd = unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
                libc::sigaddset(set.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), ptr::null_mut());
            libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// Returns once the VM has ended or been stopped. A hang-up of the shim's stops it at once,
    /// and so does a second signal.
    pub fn supervise(&self, vm: &Vm, shim: &UnixStream) -> io::Result<()> {
        thread::scope(|scope| {
            let supervise = || {
                if !self.wait(vm, shim, None)? {
                    return Ok(());
                }
                thread::Builder::new().spawn_scoped(scope, || shut_down(vm))?;
                let timeout = SHUTDOWN_TIMEOUT.try_into().map_err(io::Error::other)?;
                self.wait(vm, shim, Some(&timeout)).map(drop)
            };
            let outcome = supervise();
            vm.stop();
            outcome
        })
    }

    /// Waits for a signal, for the VM's end or for the shim's. Returns whether it was a signal.
    fn wait(&self, vm: &Vm, shim: &UnixStream, timeout: Option<&Timespec>) -> io::Result<bool> {
        let mut sources = [
            PollFd::new(&self.0, PollFlags::IN),
            PollFd::new(vm, PollFlags::IN),
            PollFd::new(shim, PollFlags::RDHUP),
        ];
        retry_on_intr(|| poll(&mut sources, timeout))?;
        if sources[0].revents().is_empty() {
            return Ok(false);
        }
        (&self.0).read_exact(&mut [0; size_of::<libc::signalfd_siginfo>()])?;
        Ok(true)
    }
}

fn shut_down(vm: &Vm) {
    eprintln!("the VM's process got a signal to terminate, and stops its containers");
    // If containerd has deleted them all meanwhile, the VM has been stopped.
    if let Err(error) = terminate_containers(vm)
        && vm.try_wait().is_none()
    {
        eprintln!("cannot stop the containers: {error:#}");
    }
    vm.press_power_button();
}

fn terminate_containers(vm: &Vm) -> Result<()> {
    let process = vm.spawn(&guest::command())?;
    rpc::send(process.stdin.as_ref().context("it takes no input")?, &Part::Shutdown)?;
    process.wait()?;
    Ok(())
}
