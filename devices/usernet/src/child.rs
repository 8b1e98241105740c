//! How a program becomes the helper that its parent asked for.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use log::LevelFilter;
use rustix::process::{getegid, geteuid, getgid, getuid};
use serde::{Deserialize, Serialize};
use turnstile_sys::{Context, descriptors, frame, sandbox};

use crate::allow::Allow;
use crate::firewall::Firewall;
use crate::link::Link;
use crate::options::Framing;
use crate::publish::GuestPort;
use crate::stack::Stack;
use crate::{confine, logging, resolv_conf};

pub(crate) const PROCESS_NAME: &std::ffi::CStr = c"turnstile-net";

/// Set only for a helper, whose stdin is the link and whose stdout is its control socket. The value
/// is the level of the parent's log.
pub(crate) const CHILD_VARIABLE: &str = "TURNSTILE_USERNET_CHILD";

pub(crate) const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// What the parent sends on the control socket. When that socket closes, the helper ends.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Comes with a socket that is bound to a published port.
    Listen(GuestPort),
    /// The last request. The helper answers with a `Result<(), String>` once it is confined.
    Start { allow: Vec<Allow>, framing: Framing },
}

/// Whether `main` calls [`serve_if_child`]: a fact about the executable, and not about one network.
pub(crate) static HAS_ENTRY_POINT: AtomicBool = AtomicBool::new(false);

/// If this process was started as the helper of a network, serves and never returns. Otherwise
/// returns at once. Call it first in `main`, before there are threads.
pub fn serve_if_child() {
    match std::env::var(CHILD_VARIABLE) {
        Ok(level) => logging::log_to_parent(level.parse().unwrap_or(LevelFilter::Off)),
        Err(_) => return HAS_ENTRY_POINT.store(true, Ordering::Relaxed),
    }
    let result = serve();
    if let Err(error) = &result {
        log::error!("{error}");
    }
    // SAFETY: the call takes no pointer. The exit handlers belong to a program that never ran.
    unsafe { libc::_exit(result.is_err().into()) }
}

fn serve() -> io::Result<()> {
    // Anyone can set the variable, so the helper must have no rights that come from the executable.
    if (getuid(), getgid()) != (geteuid(), getegid()) {
        return Err(io::Error::other("the helper does not run from a set-ID program"));
    }
    sandbox::drop_privileges()?;
    leave_parent()?;
    let control = UnixStream::from(rustix::io::dup(rustix::stdio::stdout())?);
    match start(&control) {
        Ok(stack) => {
            frame::send(&control, &Ok::<(), String>(()))?;
            stack.run(&control)
        }
        // The parent may have given up first, over a port. Otherwise it reports the error.
        Err(error) => frame::send(&control, &Err::<(), _>(error.to_string())).or(Ok(())),
    }
}

fn start(control: &UnixStream) -> io::Result<Stack> {
    let mut listeners = Vec::new();
    let (allow, framing) = loop {
        let (request, sockets) = descriptors::receive_message(control, MAX_MESSAGE_BYTES)
            .context("take the published ports")?;
        match request {
            Request::Listen(port) => listeners.extend(sockets.into_iter().map(|it| (it, port))),
            Request::Start { allow, framing } => break (allow, framing),
        }
    };
    let firewall = Firewall::new(allow, resolv_conf::name_servers())?;
    let link = Link::new(rustix::io::dup(rustix::stdio::stdin())?, framing)?;
    let stack = Stack::new(link, firewall, listeners)?;
    confine::enter()?;
    Ok(stack)
}

/// Closes what was inherited, and ignores the signals that a terminal or a service manager sends to
/// all of a VM's processes: the guest needs its network while it shuts down.
fn leave_parent() -> io::Result<()> {
    use libc::{SIGALRM, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
    use libc::{SIGTSTP, SIGTTIN, SIGTTOU, SIGUSR1, SIGUSR2, SIGXCPU};
    let of_jobs = [SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU];
    for signal in of_jobs.into_iter().chain([SIGTERM, SIGPIPE, SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU])
    {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    // SAFETY: nothing in this process owns a descriptor yet.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } != 0 {
        Err(io::Error::last_os_error()).context("close the descriptors that it inherited")?;
    }
    descriptors::allow_all();
    Ok(rustix::thread::set_name(PROCESS_NAME)?)
}
