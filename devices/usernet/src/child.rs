//! How a program becomes the helper that its parent asked for.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use log::LevelFilter;
use serde::{Deserialize, Serialize};
use turnstile_sys::{Context, child_log, descriptors, frame, reexec, sandbox};

use crate::allow::Allow;
use crate::firewall::Firewall;
use crate::link::Link;
use crate::options::Framing;
use crate::publish::GuestPort;
use crate::stack::Stack;
use crate::{confine, resolv_conf};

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
        Ok(level) => {
            child_log::log_to_stderr("turnstile-net", level.parse().unwrap_or(LevelFilter::Off))
        }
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
    // SAFETY: this runs first in `main`.
    unsafe { reexec::leave_parent(PROCESS_NAME) }?;
    sandbox::drop_privileges()?;
    descriptors::allow_all();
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
