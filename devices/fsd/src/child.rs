//! How a program becomes the server that its parent asked for.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{getegid, geteuid, getgid, getuid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use turnstile_sys::descriptors;

use crate::lending::Borrower;
use crate::service::Service;
use crate::{Error, Options};

/// Set only for a child, whose stdin is the vhost-user socket and whose stdout leads to the parent.
pub(crate) const OPTIONS_VARIABLE: &str = "TURNSTILE_FSD_CHILD";

/// A fact about the executable, not about any one server.
static HAS_ENTRY_POINT: AtomicBool = AtomicBool::new(false);

/// If this process was started as the server of a share, serves and never returns.
/// Otherwise returns at once. Call it first in `main`, before there are threads.
pub fn serve_if_child() {
    let Some(options) = std::env::var_os(OPTIONS_VARIABLE) else {
        return HAS_ENTRY_POINT.store(true, Ordering::Relaxed);
    };
    let status = i32::from(shed_borrowed_rights().and_then(|()| serve(&options)).is_err());
    // SAFETY: it only ends the process, without the exit handlers of a program that never ran.
    unsafe { libc::_exit(status) }
}

/// Anyone can set the variable, so the server must have no rights that come from the executable.
fn shed_borrowed_rights() -> io::Result<()> {
    if getuid() != geteuid() || getgid() != getegid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // SAFETY: it only reads the auxiliary vector.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 && !getuid().is_root() {
        let none = CapabilitySet::empty();
        set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
    }
    Ok(())
}

pub(crate) fn has_entry_point() -> bool {
    HAS_ENTRY_POINT.load(Ordering::Relaxed)
}

fn serve(options: &OsStr) -> io::Result<()> {
    leave_parent();
    let frontend = UnixStream::from(rustix::io::dup(rustix::stdio::stdin())?);
    let mut control = UnixStream::from(rustix::io::dup(rustix::stdio::stdout())?);
    let options = Options::decode(options).ok_or(io::ErrorKind::InvalidInput)?;
    let [statistics, bounce] = descriptors::receive_exactly(&control)?.map(File::from);
    let borrower = Borrower::new(control.try_clone()?, bounce);
    let service = Service::confine(&options, &statistics, Some(borrower));
    let complaint = service.as_ref().err().map(Error::to_string).unwrap_or_default();
    control.write_all(format!("{complaint}\0").as_bytes())?;
    service.and_then(|service| service.run(frontend)).map_err(io::Error::other)
}

/// Sheds the descriptors and the signal mask that were inherited, and the terminal's signals.
///
/// It also ignores those that shut the VM down. A service manager sends them to every process, and
/// the guest needs its server until it has written its last data.
fn leave_parent() {
    use libc::{SIGALRM, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    use libc::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU};
    let of_terminal = [SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU];
    let of_shutdown = [SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];
    let _ = rustix::thread::set_name(c"turnstile-fsd");
    // SAFETY: nothing in this process owns a descriptor yet, no handler is installed, and a
    // zeroed set is an empty one.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        for signal in of_terminal.into_iter().chain(of_shutdown) {
            libc::signal(signal, libc::SIG_IGN);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
}
