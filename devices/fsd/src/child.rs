//! How a program becomes the server that its parent asked for.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use log::LevelFilter;
use rustix::process::getuid;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use serde::{Deserialize, Serialize};
use turnstile_sys::child_log::log_to_stderr;
use turnstile_sys::{descriptors, frame, reexec};

use crate::remote_memory::RemoteClient;
use crate::report::ReportFile;
use crate::service::Service;
use crate::{Error, Options};

/// Set only for a child, whose stdin is the vhost-user socket and whose stdout leads to the parent.
/// The value is the level of the parent's log.
pub(crate) const CHILD_VARIABLE: &str = "TURNSTILE_FSD_CHILD";

/// The limit for each of the two messages with which a child starts.
pub(crate) const MAX_MESSAGE_BYTES: usize = 128 << 10;

/// The parent's first message, which comes with the statistics, bounce and report files. The
/// child answers with a `Result<(), String>` once it is confined.
#[derive(Serialize, Deserialize)]
pub(crate) struct StartMessage {
    /// The options, without their directory: serde takes only paths that are UTF-8.
    options: Options,
    dir: OsString,
}

impl StartMessage {
    pub fn new(mut options: Options) -> Self {
        Self { dir: std::mem::take(&mut options.dir).into(), options }
    }
}

/// Whether `main` calls [`serve_if_child`]: a fact about the executable, and not about one server.
static HAS_ENTRY_POINT: AtomicBool = AtomicBool::new(false);

/// If this process was started as the server of a share, serves and never returns.
/// Otherwise returns at once. Call it first in `main`, before there are threads.
pub fn serve_if_child() {
    let Ok(level) = std::env::var(CHILD_VARIABLE) else {
        return HAS_ENTRY_POINT.store(true, Ordering::Relaxed);
    };
    log_to_stderr("turnstile-fsd", level.parse().unwrap_or(LevelFilter::Off));
    let status = match drop_executable_privileges().and_then(|()| serve()) {
        Ok(status) => status,
        Err(error) => {
            log::error!("{error}");
            1
        }
    };
    // SAFETY: the call only ends the process, without the exit handlers of a program that never ran.
    unsafe { libc::_exit(status) }
}

/// Anyone can set the variable, so the server must have no capabilities that come from the executable.
fn drop_executable_privileges() -> io::Result<()> {
    // SAFETY: the call only reads the auxiliary vector.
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

/// Returns the exit status.
fn serve() -> io::Result<i32> {
    // SAFETY: this runs first in `main`.
    unsafe { reexec::leave_parent(c"turnstile-fsd") }?;
    let frontend = UnixStream::from(rustix::io::dup(rustix::stdio::stdin())?);
    let control = UnixStream::from(rustix::io::dup(rustix::stdio::stdout())?);
    let (StartMessage { options, dir }, files) =
        descriptors::receive_message(&control, MAX_MESSAGE_BYTES)?;
    let options = Options { dir: dir.into(), ..options };
    let files: [OwnedFd; 3] =
        files.try_into().map_err(|_| frame::malformed("it lacks its files"))?;
    let [statistics, bounce, report] = files.map(File::from);
    let remote = RemoteClient::new(control.try_clone()?, bounce);
    let service = Service::confine(&options, &statistics, remote, Some(ReportFile(report.into())));
    frame::send(&control, &service.as_ref().map(drop).map_err(Error::to_string))?;
    // The parent reports why there is no service.
    let Ok(service) = service else { return Ok(1) };
    service.run(frontend).map_err(io::Error::other)?;
    Ok(0)
}
