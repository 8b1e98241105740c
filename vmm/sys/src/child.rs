//! Child processes that cannot outlive this one.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal, setsid};

/// A child that is killed when dropped, and by the kernel if the thread that started it dies first.
///
/// It has a session of its own, so the signals of this process's terminal do not reach it.
#[derive(Debug)]
pub struct ChildGuard(Child);

impl ChildGuard {
    /// Starts `command`, which inherits the descriptors `shared` under their present numbers.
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
        let tether = move || {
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
        unsafe { command.pre_exec(tether) };
        command.spawn().map(Self)
    }

    /// Waits for the child to end by itself.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.0.wait()
    }

    /// Kills the child unless it has ended already, and says how it ended.
    pub fn stop(&mut self) -> io::Result<ExitStatus> {
        self.0.kill()?;
        self.0.wait()
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.stop();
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
        // Linux has had that call since 5.11.
        for fd in FIRST.cast_signed()..libc::getdtablesize() {
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
    }
}
