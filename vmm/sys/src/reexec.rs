//! The first steps of a server that is its parent's executable, run again.

use std::ffi::CStr;
use std::io;

use rustix::process::{getegid, geteuid, getgid, getuid};

/// Names the process, drops the descriptors and the signal mask that it has inherited, and ignores
/// the terminal's signals.
///
/// The signals that shut a VM down are ignored too. A service manager sends them to every process, and
/// the guest needs its servers until it has written its last data.
///
/// # Errors
///
/// If the executable is set-ID. Anyone can run it as a server, so that must gain no rights.
///
/// # Safety
///
/// Nothing in the process may own a descriptor beyond the standard streams.
pub unsafe fn leave_parent(name: &CStr) -> io::Result<()> {
    use libc::{SIGALRM, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    use libc::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU};
    if getuid() != geteuid() || getgid() != getegid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let of_terminal = [SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU];
    let of_shutdown = [SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];
    // The name only helps those who read `ps`.
    let _ = rustix::thread::set_name(name);
    // SAFETY: the caller vouches for the descriptors, no handler is installed, and a zeroed set is an
    // empty one.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        for signal in of_terminal.into_iter().chain(of_shutdown) {
            libc::signal(signal, libc::SIG_IGN);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
    Ok(())
}
