//! Child processes that cannot outlive this one.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, PidfdFlags, Signal, getpid, getppid, kill_process, kill_process_group, pidfd_open,
    set_parent_process_death_signal, setsid,
};

use crate::poll::wait_readable;

/// A child that is killed and reaped when dropped.
#[derive(Debug)]
pub struct ChildGuard(Child);

impl ChildGuard {
    /// Starts `command`, which inherits the descriptors `shared` under their present numbers.
    ///
    /// The kernel kills the child if the calling thread dies first. The child leads a session and a
    /// process group of its own, so the signals of this process's terminal do not reach it.
    pub fn spawn(command: Command, shared: &[BorrowedFd<'_>]) -> io::Result<Self> {
        // SAFETY: the closure does nothing.
        unsafe { Self::spawn_after(command, shared, || Ok(())) }
    }

    /// Like [`spawn`](Self::spawn), but the child calls `last_step` just before it runs `command`.
    ///
    /// # Safety
    ///
    /// `last_step` runs after a fork, so it must neither allocate nor take a lock.
    pub unsafe fn spawn_after(
        mut command: Command,
        shared: &[BorrowedFd<'_>],
        last_step: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let parent = getpid();
        let shared: Vec<RawFd> = shared.iter().map(AsRawFd::as_raw_fd).collect();
        let prepare = move || {
            setsid()?;
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The signal is not sent for a death that came before the request.
            if getppid() != Some(parent) {
                return Err(Errno::SRCH.into());
            }
            close_others_on_exec();
            for &fd in &shared {
                // SAFETY: the caller's borrows keep these open until `spawn` returns.
                fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
            }
            last_step()
        };
        // SAFETY: the closure only makes system calls, and the caller vouches for `last_step`.
        unsafe { command.pre_exec(prepare) };
        command.spawn().map(Self)
    }

    /// A pidfd of the child, which turns readable when the child ends. The child must not have
    /// been waited for.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        Ok(pidfd_open(Pid::from_child(&self.0), PidfdFlags::empty())?)
    }

    /// Waits for the child to end. Returns `None` if it still runs after `timeout`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> io::Result<Option<ExitStatus>> {
        if let Some(status) = self.0.try_wait()? {
            return Ok(Some(status));
        }
        let [has_ended] = wait_readable([self.pidfd()?.as_fd()], Some(timeout))?;
        // The status of a child that is being traced comes only after its tracer has seen it.
        if has_ended { self.0.wait().map(Some) } else { self.0.try_wait() }
    }

    /// Signals the child, and returns whether it was still running.
    pub fn signal(&mut self, signal: Signal) -> io::Result<bool> {
        self.signal_with(kill_process, signal)
    }

    /// Signals the process group that the child leads, and returns whether the child was still
    /// running.
    pub fn signal_group(&mut self, signal: Signal) -> io::Result<bool> {
        self.signal_with(kill_process_group, signal)
    }

    /// Kills the child unless it has ended already, and says how it ended.
    pub fn stop(&mut self) -> io::Result<ExitStatus> {
        self.0.kill()?;
        self.0.wait()
    }

    fn signal_with(
        &mut self,
        kill: fn(Pid, Signal) -> Result<(), Errno>,
        signal: Signal,
    ) -> io::Result<bool> {
        // The ID of a reaped child may be another process's.
        let is_running = self.0.try_wait()?.is_none();
        if is_running {
            kill(Pid::from_child(&self.0), signal)?;
        }
        Ok(is_running)
    }
}

/// Guards a child that was started in another way. Only the drop kills it.
impl From<Child> for ChildGuard {
    fn from(child: Child) -> Self {
        Self(child)
    }
}

impl Deref for ChildGuard {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for ChildGuard {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            log::warn!("cannot stop process {}: {error}", self.0.id());
        }
    }
}

/// Keeps from the next program the descriptors that this one has itself inherited, as from a shell.
fn close_others_on_exec() {
    const FIRST: libc::c_uint = 3;
    // SAFETY: these calls take no pointer, and change only a flag of each descriptor.
    unsafe {
        if libc::syscall(libc::SYS_close_range, FIRST, !0_u32, libc::CLOSE_RANGE_CLOEXEC) == 0 {
            return;
        }
        // Linux has had CLOSE_RANGE_CLOEXEC since 5.11.
        for fd in FIRST.cast_signed()..libc::getdtablesize() {
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_wait_ends_with_the_timeout_or_the_child_and_a_reaped_child_gets_no_signal() {
        let mut sleep = Command::new("sleep");
        sleep.arg("1000");
        let mut child = ChildGuard::spawn(sleep, &[]).unwrap();
        assert_eq!(child.wait_timeout(Duration::from_millis(10)).unwrap(), None);
        assert!(child.signal_group(Signal::TERM).unwrap());
        for _ in 0..2 {
            let status = child.wait_timeout(Duration::MAX).unwrap().unwrap();
            assert_eq!(status.signal(), Some(libc::SIGTERM));
        }
        assert!(!child.signal(Signal::TERM).unwrap());
    }
}
