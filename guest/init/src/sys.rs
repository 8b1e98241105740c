//! The system calls for which neither the standard library nor rustix has a safe form.

use std::arch::asm;
use std::convert::Infallible;
use std::ffi::c_int;
use std::io;
use std::ops::Range;

use anyhow::{Context, Result};
use rustix::process::Pid;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::console;

/// Where programs are looked for. The kernel gives PID 1 no `PATH`.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// This thread's access to a range of I/O ports. The threads and processes that it starts meanwhile
/// inherit the access, and keep it. Without access, the functions below raise SIGSEGV.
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

pub fn read_port(port: u16) -> u8 {
    let value;
    // SAFETY: the port is the monitor's, and has nothing to do with this process's memory.
    unsafe { asm!("in al, dx", out("al") value, in("dx") port, options(nomem, nostack)) };
    value
}

pub fn read_port_u32(port: u16) -> u32 {
    let value;
    // SAFETY: the port is the monitor's, and has nothing to do with this process's memory.
    unsafe { asm!("in eax, dx", out("eax") value, in("dx") port, options(nomem, nostack)) };
    value
}

pub fn write_port(port: u16, value: u8) {
    // SAFETY: the port is the monitor's, and has nothing to do with this process's memory.
    unsafe { asm!("out dx, al", in("al") value, in("dx") port, options(nomem, nostack)) };
}

/// Gives up root for good, unless `uid` is root.
pub fn become_user(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    // SAFETY: the first call reads as many groups as it is told, and the others take no pointer.
    unsafe {
        check(libc::setgroups(groups.len(), groups.as_ptr()))?;
        check(libc::setgid(gid))?;
        check(libc::setuid(uid))?;
    }
    Ok(())
}

/// Runs `child` in a copy of this process, which reports its error and exits.
pub fn fork(child: impl FnOnce() -> Result<Infallible>) -> Result<Pid> {
    // SAFETY: no other thread is left by now, so the copy holds no other thread's lock.
    let pid = check(unsafe { libc::fork() }).context("cannot fork")?;
    if let Some(pid) = Pid::from_raw(pid) {
        return Ok(pid);
    }
    let Err(error) = child();
    console::warn(&error);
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

pub fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
