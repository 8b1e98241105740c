//! The parent's handle on a helper.

use std::ffi::OsStr;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use turnstile_sys::child_log::ChildLog;
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::threads::{Role, Threads};
use turnstile_sys::{Context, descriptors, frame, wait_readable};

use crate::child::{CHILD_VARIABLE, HAS_ENTRY_POINT, MAX_MESSAGE_BYTES, PROCESS_NAME, Request};
use crate::error::Error;
use crate::link;
use crate::options::{Framing, Options};
use crate::stack::DRAIN_TIMEOUT;

/// The system calls of [`Network::on_failure`]'s thread, and of a thread that drops a [`Network`].
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[READ_LOG],
    close: &[READ_LOG, Rule::Calls(&[Sysno::shutdown, Sysno::pidfd_send_signal, Sysno::wait4])],
    ..DevicePolicy::NONE
};

const READ_LOG: Rule = Rule::Calls(&[Sysno::ppoll, Sysno::read]);

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// A helper that has not ended by then is stopped or stuck, and is killed.
const STOP_TIMEOUT: Duration = DRAIN_TIMEOUT.saturating_add(Duration::from_secs(2));

/// The helper process that is one guest's network.
///
/// Dropping this gives the helper a few seconds to deliver what the guest has sent, and then reaps
/// it, which frees the published ports.
pub struct Network {
    child: Child,
    /// The sandbox allows signals through this, and not by a process ID.
    pidfd: OwnedFd,
    control: UnixStream,
    log: Arc<ChildLog>,
    is_stopping: Arc<AtomicBool>,
}

impl Network {
    /// Binds the published ports, runs this program again as the helper, and waits until that has
    /// confined itself. `main` must have called [`serve_if_child`](crate::serve_if_child).
    ///
    /// The descriptor is the VMM's end of the link: a Unix datagram socket that does not block,
    /// with one frame in each datagram. The helper cannot outlive this process.
    pub fn start(options: &Options, framing: Framing) -> Result<(Self, OwnedFd), Error> {
        if !HAS_ENTRY_POINT.load(Ordering::Relaxed) {
            return Err(Error::NoEntryPoint);
        }
        let (link, helper_link) = link::pair().context("make its link")?;
        let network = Self::spawn(helper_link).context("start its helper")?;
        for ports in &options.publish {
            for bound in ports.bind() {
                let (socket, guest_port) = bound?;
                network.request(&Request::Listen(guest_port), &[socket.as_fd()])?;
            }
            log::debug!("published {ports}");
        }
        network.request(&Request::Start { allow: options.allow.clone(), framing }, &[])?;
        network.answer()?;
        log::debug!("started the user network's helper {}", network.id());
        network.log.forward_pending();
        Ok((network, link))
    }

    /// The helper's process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Starts one of `threads`, which passes the helper's log on, and calls `report` if the helper
    /// ends before this is dropped. In a sandbox, the policy must list [`POLICY`], and `report` can
    /// do little but take locks, log and write.
    pub fn on_failure(
        &self,
        threads: &Threads,
        report: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let log = Arc::clone(&self.log);
        let is_stopping = Arc::clone(&self.is_stopping);
        let watch = move || {
            // Only the helper has the pipe's other end, which closes however the helper ends.
            while log.forward_next() {}
            if !is_stopping.load(Ordering::Acquire) {
                report();
            }
        };
        threads.spawn("usernet-watch".into(), Role::Device(&POLICY), watch).map(drop)
    }

    fn spawn(link: OwnedFd) -> io::Result<Self> {
        let (control, helper_control) = UnixStream::pair()?;
        control.set_read_timeout(Some(START_TIMEOUT))?;
        control.set_write_timeout(Some(START_TIMEOUT))?;
        let (log, stderr) = io::pipe()?;
        // The helper must not wait for a parent that reads its log late.
        rustix::io::ioctl_fionbio(&stderr, true)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(OsStr::from_bytes(PROCESS_NAME.to_bytes())).current_dir("/").process_group(0);
        // The environment may hold secrets, and the helper can reach the network.
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
        command.env(CHILD_VARIABLE, log::max_level().as_str());
        let child =
            command.stdin(link).stdout(OwnedFd::from(helper_control)).stderr(stderr).spawn()?;
        Ok(Self {
            pidfd: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?,
            child,
            control,
            log: Arc::new(ChildLog::new(log, "user network".into())),
            is_stopping: Arc::default(),
        })
    }

    fn request(&self, request: &Request, sockets: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let sent = descriptors::send_message(&self.control, request, sockets);
        if sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            // The helper has given up, and has said why.
            self.answer()?;
        }
        Ok(sent.context("set its helper up")?)
    }

    fn answer(&self) -> Result<(), Error> {
        let cause = match frame::receive::<Result<(), String>>(&self.control, MAX_MESSAGE_BYTES) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(cause)) => io::Error::other(cause),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                io::ErrorKind::TimedOut.into()
            }
            Err(_) => io::Error::other("it ended without an answer"),
        };
        Err(Error::Child(cause))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Release);
        let has_ended = self.control.shutdown(Shutdown::Both).is_ok()
            && matches!(wait_readable([self.pidfd.as_fd()], Some(STOP_TIMEOUT)), Ok([true]));
        if !has_ended && let Err(error) = pidfd_send_signal(&self.pidfd, Signal::KILL) {
            log::debug!("cannot kill the user network's helper: {error}");
        }
        let status = self.child.wait();
        self.log.forward_pending();
        log::debug!("the user network's helper {} has ended: {status:?}", self.id());
    }
}
