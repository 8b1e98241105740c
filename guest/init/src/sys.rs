//! The system calls for which neither the standard library nor rustix has a safe form.

use std::arch::asm;
use std::convert::Infallible;
use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::{mem, ptr};

use anyhow::{Context, Result};
use rustix::process::Pid;
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Where programs are looked for. The kernel gives PID 1 no `PATH`.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Signals that are read from a descriptor in place of being delivered.
pub struct Signals(File);

impl Signals {
    pub fn catch(signals: &[c_int]) -> io::Result<Self> {
        let set = block_only(signals)?;
        // SAFETY: `set` is initialised.
        let fd = check(unsafe { libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// For a child, which would otherwise keep the caught signals blocked across `exec`.
    pub fn release_all() -> io::Result<()> {
        block_only(&[]).map(drop)
    }

    /// Runs `work` with every signal blocked, which the threads that it starts inherit.
    pub fn blocked_during<T>(work: impl FnOnce() -> T) -> io::Result<T> {
        // SAFETY: a set of zeroes is valid, and each call gets pointers to whole sets.
        unsafe {
            let mut all = mem::zeroed();
            let mut previous = mem::zeroed();
            libc::sigfillset(&raw mut all);
            check(libc::sigprocmask(libc::SIG_SETMASK, &raw const all, &raw mut previous))?;
            let result = work();
            check(libc::sigprocmask(libc::SIG_SETMASK, &raw const previous, ptr::null_mut()))?;
            Ok(result)
        }
    }

    pub fn next(&self) -> io::Result<c_int> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.0).read_exact(&mut info)?;
        // The signal's number is the first field.
        Ok(c_int::from_ne_bytes([info[0], info[1], info[2], info[3]]))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One I/O port, for the thread that has opened it.
pub struct Port(u16);

impl Port {
    pub fn open(number: u16) -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        check(unsafe { libc::ioperm(number.into(), 1, 1) }).map(|_| Self(number))
    }

    pub fn read(&self) -> u8 {
        let value;
        // SAFETY: the port is the monitor's, and has nothing to do with this process's memory.
        unsafe { asm!("in al, dx", out("al") value, in("dx") self.0, options(nomem, nostack)) };
        value
    }

    pub fn write(&self, value: u8) {
        // SAFETY: as above.
        unsafe { asm!("out dx, al", in("al") value, in("dx") self.0, options(nomem, nostack)) };
    }
}

/// This thread's access to a range of I/O ports. Whatever it starts meanwhile inherits that.
pub struct PortAccess(Range<u16>);

impl PortAccess {
    pub fn open(ports: Range<u16>) -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        check(unsafe { libc::ioperm(ports.start.into(), ports.len() as _, 1) })?;
        Ok(Self(ports))
    }
}

impl Drop for PortAccess {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::ioperm(self.0.start.into(), self.0.len() as _, 0) };
    }
}

/// Without [`PortAccess`], the process dies of SIGSEGV.
pub fn read_port_u32(port: u16) -> u32 {
    let value;
    // SAFETY: the port is the monitor's, and has nothing to do with this process's memory.
    unsafe { asm!("in eax, dx", out("eax") value, in("dx") port, options(nomem, nostack)) };
    value
}

fn block_only(signals: &[c_int]) -> io::Result<libc::sigset_t> {
    // SAFETY: on Linux a set of zeroes is the empty set, and each call gets a pointer to it.
    unsafe {
        let mut set = mem::zeroed();
        for &signal in signals {
            libc::sigaddset(&raw mut set, signal);
        }
        check(libc::sigprocmask(libc::SIG_SETMASK, &raw const set, ptr::null_mut()))?;
        Ok(set)
    }
}

/// As kill(2), which unlike rustix takes real-time signals.
pub fn signal(target: c_int, signal: c_int) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(target, signal) };
}

/// Signals every process but this one.
pub fn signal_all(number: c_int) {
    signal(-1, number);
}

/// Gives up root for good, unless `uid` is root.
pub fn become_user(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    // SAFETY: the first call reads as many groups as it is told, and the others take no pointer.
    unsafe {
        check(libc::setgroups(groups.len(), groups.as_ptr()))?;
        check(libc::setgid(gid))?;
        check(libc::setuid(uid)).map(drop)
    }
}

/// Runs `child` in a copy of this process, which reports its error and exits.
pub fn fork(child: impl FnOnce() -> Result<Infallible>) -> Result<Pid> {
    // SAFETY: no other thread is left by now, so the copy holds no other thread's lock.
    let pid = check(unsafe { libc::fork() }).context("cannot fork")?;
    if let Some(pid) = Pid::from_raw(pid) {
        return Ok(pid);
    }
    let Err(error) = child();
    crate::warn(&error);
    exit(1)
}

/// Ends a child of [`fork`].
pub fn exit(status: c_int) -> ! {
    // SAFETY: the call takes no pointer.
    unsafe { libc::_exit(status) }
}

/// Makes the next child the first process of a new PID namespace.
pub fn unshare_pids() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWPID) }?)
}

/// Waits until the console has sent all that was written to it.
pub fn drain_console() {
    let _ = rustix::termios::tcdrain(rustix::stdio::stderr());
}

pub fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
