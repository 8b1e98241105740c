//! The parent's handle on a server.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::fs::MemfdFlags;
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use turnstile_devices::virtio::fs::POLICY;
use turnstile_sys::child_log::ChildLog;
use turnstile_sys::threads::{CpuTime, Role, Threads};
use turnstile_sys::{Context, descriptors, frame};

use crate::child::{self, MAX_MESSAGE_BYTES, StartMessage};
use crate::remote_memory::{self, DeviceMemory};
use crate::report::ReportFile;
use crate::statistics::{Operation, Statistics, Transfers};
use crate::{Cache, Error, Options};

/// Only a directory on a file system that hangs takes this long.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// A child process that serves one directory. Dropping this ends and reaps it.
pub struct Server {
    child: Child,
    dir: PathBuf,
    cache: Cache,
    /// The child's pidfd. The sandbox allows signals through this, and not the `kill` of a `ChildGuard`.
    process: OwnedFd,
    statistics: Statistics,
    control: UnixStream,
    bounce: File,
    report: ReportFile,
    log: Arc<ChildLog>,
    log_thread: Option<JoinHandle<()>>,
    copy_thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Runs this program again as a server, and waits until that has confined itself. `main` must
    /// have called [`serve_if_child`](crate::serve_if_child).
    ///
    /// The stream is the frontend's end of the vhost-user connection. The child ends when the
    /// stream closes, so it cannot outlive this process.
    pub fn spawn(options: &Options) -> Result<(Self, UnixStream), Error> {
        options.check()?;
        if !child::has_entry_point() {
            return Err(Error::NoEntryPoint);
        }
        let (server, frontend) = Self::start(options).context("start")?;
        log::debug!("started file server {} for {}", server.id(), options.dir.display());
        server.wait_until_confined().context("get ready")?.map_err(Error::Child)?;
        server.log.forward_pending();
        Ok((server, frontend))
    }

    /// The operations that have occurred, in the order of their opcodes. A request is counted
    /// before the guest sees its reply, and the counts outlive the child.
    pub fn operations(&self) -> Vec<Operation> {
        self.statistics.operations()
    }

    /// The data that the guest has read and written.
    pub fn transfers(&self) -> Transfers {
        self.statistics.transfers()
    }

    /// The CPU time of all the child's threads, which can still be read once the child has ended.
    pub fn cpu_time(&self) -> io::Result<CpuTime> {
        CpuTime::of_process(Pid::from_child(&self.child))
    }

    /// How long the guest may trust what it has read.
    pub fn cache(&self) -> Cache {
        self.cache
    }

    /// The directory that is served.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where the child says how its last save or restore has gone.
    pub fn report_file(&self) -> ReportFile {
        self.report.clone()
    }

    /// The child's process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Starts a thread that calls `report` if the child ends other than by its connection closing.
    /// Use this with a frontend that would not notice. Dropping the server may count as such an end.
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
    pub fn serve_device_memory(
        &mut self,
        memory: impl DeviceMemory,
        threads: &Threads,
    ) -> Result<(), Error> {
        let start = || {
            let socket = self.control.try_clone()?;
            let bounce = self.bounce.try_clone()?;
            let serve = move || remote_memory::serve(&socket, &bounce, &memory);
            threads.spawn("fsd-copy".into(), Role::Device(&POLICY), serve)
        };
        if self.copy_thread.is_none() {
            self.copy_thread = Some(start().context("reach the DAX window")?);
            remote_memory::announce(&self.control).context("reach the DAX window")?;
        }
        Ok(())
    }

    /// Logs the child's messages as they come, on one of `threads`, if the log's level is `info` or
    /// more verbose. Otherwise those after its start are logged when the server is dropped.
    pub fn forward_log(&mut self, threads: &Threads) -> Result<(), Error> {
        if self.log_thread.is_none() && log::max_level() >= log::Level::Info {
            let log = Arc::clone(&self.log);
            let forward = move || while log.forward_next() {};
            let thread = threads.spawn("fsd-log".into(), Role::Device(&POLICY), forward);
            self.log_thread = Some(thread.context("forward its log")?);
        }
        Ok(())
    }

    fn start(options: &Options) -> io::Result<(Self, UnixStream)> {
        let (frontend, backend) = UnixStream::pair()?;
        let (control, child_control) = UnixStream::pair()?;
        let counts = Statistics::new_file(options.queues)?;
        let statistics = Statistics::map(&counts)?;
        let bounce = File::from(rustix::fs::memfd_create("fsd-bounce", MemfdFlags::CLOEXEC)?);
        let message = StartMessage::new(options.clone());
        let report = ReportFile::new()?;
        let files = [counts.as_fd(), bounce.as_fd(), report.0.as_fd()];
        descriptors::send_message(&control, &message, &files)?;
        let (log, stderr) = io::pipe()?;
        // The child must not wait for a parent that reads its log late.
        rustix::io::ioctl_fionbio(&stderr, true)?;
        let child = Command::new("/proc/self/exe")
            .arg0("turnstile-fsd")
            .env(child::CHILD_VARIABLE, log::max_level().as_str())
            .stdin(OwnedFd::from(backend))
            .stdout(OwnedFd::from(child_control))
            .stderr(stderr)
            // Out of the terminal's foreground group, from its first instruction.
            .process_group(0)
            .spawn()?;
        let server = Self {
            process: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?,
            log: Arc::new(ChildLog::new(log, format!("file server {}", child.id()))),
            child,
            dir: options.dir.clone(),
            cache: options.cache,
            statistics,
            control,
            bounce,
            report,
            log_thread: None,
            copy_thread: None,
        };
        Ok((server, frontend))
    }

    /// Returns the child's answer: that it is ready, or why it is not.
    fn wait_until_confined(&self) -> io::Result<Result<(), String>> {
        self.control.set_read_timeout(Some(START_TIMEOUT))?;
        let answer = frame::receive(&self.control, MAX_MESSAGE_BYTES);
        self.control.set_read_timeout(None)?;
        answer.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => io::Error::other("it ended without saying why"),
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The child buffers nothing, so it needs no time. The call fails only if it has been reaped.
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
        match self.child.wait() {
            Ok(status) => log::debug!("file server {} has ended: {status}", self.id()),
            Err(error) => log::debug!("cannot wait for file server {}: {error}", self.id()),
        }
        // This ends the copy thread. The socket is connected, so the call cannot fail.
        let _ = self.control.shutdown(Shutdown::Both);
        for thread in self.copy_thread.take().into_iter().chain(self.log_thread.take()) {
            // The panic hook has reported a panic already.
            let _ = thread.join();
        }
        self.log.forward_pending();
    }
}
