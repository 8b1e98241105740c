//! The parent's handle on a server.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::fs::MemfdFlags;
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use turnstile_sys::descriptors;
use turnstile_sys::threads::{Role, Threads};

use crate::lending::{self, DeviceMemory};
use crate::statistics::{Operation, Statistics};
use crate::{Error, Options, child};

/// Only a directory on a file system that hangs takes this long.
const START_TIMEOUT: Duration = Duration::from_secs(60);

const LONGEST_COMPLAINT: u64 = 8192;

/// A child process that serves one directory. Dropping this ends and reaps it.
pub struct Server {
    child: Child,
    dir: PathBuf,
    /// A sandbox can allow signals by this and no others.
    process: OwnedFd,
    statistics: Statistics,
    control: UnixStream,
    bounce: File,
    lender: Option<JoinHandle<()>>,
}

impl Server {
    /// Runs this program again as a server, and waits until that has confined itself. `main` must
    /// have called [`serve_if_child`](crate::serve_if_child).
    ///
    /// The stream is the frontend's end of the vhost-user connection. The child ends when it
    /// closes, so it cannot outlive this process.
    pub fn spawn(options: &Options) -> Result<(Self, UnixStream), Error> {
        options.check()?;
        if !child::has_entry_point() {
            return Err(Error::NoEntryPoint);
        }
        let (server, frontend) = Self::start(options).map_err(Error::host("start"))?;
        match server.complaint().map_err(Error::host("get ready"))? {
            complaint if complaint.is_empty() => Ok((server, frontend)),
            complaint => Err(Error::Child(complaint)),
        }
    }

    /// The operations that have occurred, in the order of their opcodes. A request is counted
    /// before the guest sees its reply, and the counts outlive the child.
    pub fn operations(&self) -> Vec<Operation> {
        self.statistics.operations()
    }

    /// The directory that it serves.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The child's process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Starts a thread that calls `report` if the child ends other than by its connection closing.
    /// It is for a frontend that would not notice. Dropping this server may count as such an end.
    pub fn on_failure(&self, report: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let process = self.process.try_clone()?;
        let watch = move || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let end = retry_on_intr(|| waitid(WaitId::PidFd(process.as_fd()), options));
            if let Ok(Some(end)) = end
                && end.exit_status() != Some(0)
            {
                report();
            }
        };
        thread::Builder::new().name("fsd-watch".into()).spawn(watch).map(drop)
    }

    /// Lets requests have buffers in `memory`, as when a guest appends to a file from a mapping
    /// of another. Without this they fail with `EFAULT`.
    ///
    /// Starts one of `threads`. Only the first call counts.
    pub fn lend(&mut self, memory: impl DeviceMemory, threads: &Threads) -> Result<(), Error> {
        let start = || {
            let (socket, bounce) = (self.control.try_clone()?, self.bounce.try_clone()?);
            threads.spawn("fsd-lender".into(), Role::Share, move || {
                lending::lend(&socket, &bounce, &memory)
            })
        };
        if self.lender.is_none() {
            self.lender = Some(start().map_err(Error::host("reach the DAX window"))?);
            lending::announce(&self.control).map_err(Error::host("reach the DAX window"))?;
        }
        Ok(())
    }

    fn start(options: &Options) -> io::Result<(Self, UnixStream)> {
        let (frontend, backend) = UnixStream::pair()?;
        let (control, child_control) = UnixStream::pair()?;
        let counts = Statistics::new_file(options.queues)?;
        let statistics = Statistics::map(&counts)?;
        let bounce = File::from(rustix::fs::memfd_create("fsd-bounce", MemfdFlags::CLOEXEC)?);
        descriptors::send(&control, &[0], &[counts.as_fd(), bounce.as_fd()])?;
        let child = Command::new("/proc/self/exe")
            .arg0("turnstile-fsd")
            .env(child::OPTIONS_VARIABLE, options.encode())
            .stdin(OwnedFd::from(backend))
            .stdout(OwnedFd::from(child_control))
            .stderr(Stdio::null())
            // Out of the terminal's foreground group, from its first instruction.
            .process_group(0)
            .spawn()?;
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let dir = options.dir.clone();
        Ok((Self { child, dir, process, statistics, control, bounce, lender: None }, frontend))
    }

    /// The child's first words, which end with a NUL. There are none if it is ready.
    fn complaint(&self) -> io::Result<String> {
        let mut words = Vec::new();
        self.control.set_read_timeout(Some(START_TIMEOUT))?;
        match BufReader::new((&self.control).take(LONGEST_COMPLAINT)).read_until(0, &mut words) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(io::ErrorKind::TimedOut.into());
            }
            Ok(_) if words.pop() == Some(0) => {}
            _ => return Err(io::Error::other("it ended without saying why")),
        }
        self.control.set_read_timeout(None)?;
        Ok(String::from_utf8_lossy(&words).into_owned())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // It buffers nothing, so there is nothing to wait for.
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
        let _ = self.child.wait();
        let _ = self.control.shutdown(Shutdown::Both);
        if let Some(lender) = self.lender.take() {
            let _ = lender.join();
        }
    }
}
