//! `--detach`: runs a VM in the background, with its output in a log.
//!
//! The process that the user started is the launcher, which waits until the VM is up and prints its
//! ID. Its child is the [`Keeper`] of the log, in a session of its own. The keeper's child runs the VM.

mod keeper;
mod log_file;

use std::fs::{self, File};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use keeper::{Keeper, MAX_ID_MESSAGE_BYTES, Start};
use log_file::LogWriter;
pub use log_file::{LogReader, Stream, logged_ids};
use rustix::process::{Pid, PidfdFlags, pidfd_open, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use tempfile::TempPath;
use turnstile_sys::{Context, frame};

use crate::args::RunArgs;
use crate::failure::{self, Failure};
use crate::{output, signals};

const DETACH: &str = "detach";

/// Which process [`detach`] has returned in.
pub enum Side {
    /// The launcher, which is to exit with this status.
    Launcher(u8),
    /// The process that is to run the VM.
    Vm(Launcher),
}

/// The way from a detached VM's process to its launcher.
pub struct Launcher(UnixStream);

impl Launcher {
    /// Lets the launcher succeed. What is written to stderr from here on reaches only the log.
    pub fn report_up(self, id: &str) {
        // These calls fail only if the keeper was killed, and the VM can do without it.
        let _ = frame::send(&self.0, &id);
        let _ = io::copy(&mut &self.0, &mut io::sink());
    }
}

/// The process must have no other thread.
pub fn detach(args: &RunArgs) -> Result<Side, Failure> {
    let directory = turnstile_api::control::directory().context("keep a log for --detach")?;
    let (log, temporary) = LogWriter::create(&directory).context("keep a log for --detach")?;
    let callers_pipes = inherited_pipes().context(DETACH)?;
    let (to_keeper, to_launcher) = UnixStream::pair().context(DETACH)?;
    // SAFETY: it installs no handler. With SIGCHLD ignored, a child would leave no status.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    if let Some(keeper) = fork().context(DETACH)? {
        drop((log, to_launcher));
        log_file::remove_old_logs(&directory);
        return launch(keeper, &to_keeper, temporary, &directory).map(Side::Launcher);
    }
    // Only the launcher may remove the log.
    let _temporary = ManuallyDrop::new(temporary);
    drop(to_keeper);
    for fd in callers_pipes {
        // SAFETY: the descriptor was inherited, so nothing in this process owns it.
        unsafe { libc::close(fd) };
    }
    Ok(Side::Vm(start_keeper(log, to_launcher, args).context(DETACH)?))
}

/// Waits until the VM is up or has failed, and returns the exit status.
fn launch(keeper: Pid, news: &UnixStream, log: TempPath, directory: &Path) -> Result<u8, Failure> {
    if let Ok(id) = frame::receive::<String>(news, MAX_ID_MESSAGE_BYTES) {
        if let Err(failure) = log.persist(log_file::log_path(directory, &id)) {
            log::warn!("the VM has no log: {}", failure.error);
        }
        return output::print(id + "\n");
    }
    match keeper::exit_status(keeper).context("wait for the VM")? {
        // The VM's process has said why it failed.
        status @ 1..=failure::NOT_FOUND => Ok(status),
        0 => Err(Failure::host(DETACH, "the VM ended before it was up")),
        status => Err(Failure { status, message: "a signal ended the VM before it was up".into() }),
    }
}

/// Makes this process the keeper, and returns only in its child.
fn start_keeper(log: LogWriter, launcher: UnixStream, args: &RunArgs) -> io::Result<Launcher> {
    setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let (from_stdout, stdout) = io::pipe()?;
    let (from_stderr, stderr) = io::pipe()?;
    let (to_vm, to_keeper) = UnixStream::pair()?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    let Some(vm) = fork()? else {
        dup2_stdout(stdout)?;
        dup2_stderr(stderr)?;
        if args.command.wants_input() {
            dup2_stdin(endless_input()?)?;
        }
        return Ok(Launcher(to_keeper));
    };

    drop((stdout, stderr, to_keeper));
    let keeper = Keeper {
        vm,
        log,
        outputs: vec![(Stream::Stdout, from_stdout), (Stream::Stderr, from_stderr)],
    };
    let keep = || {
        signals::ignore_all_endings();
        signals::ignore_file_size_limit();
        let callers_stderr = io::stderr().as_fd().try_clone_to_owned()?;
        dup2_stderr(null)?;
        let pidfd = pidfd_open(vm, PidfdFlags::empty())?;
        args.sandbox.enter_to_keep_log()?;
        keeper.run(Start { vm: to_vm, pidfd, launcher, callers_stderr })
    };
    let status = keep().unwrap_or(failure::HOST_FAILED);
    // SAFETY: it takes no pointer. The exit handlers are the launcher's to run.
    unsafe { libc::_exit(status.into()) }
}

/// An input on which nothing comes, not even its end, so that a shell waits there.
fn endless_input() -> io::Result<OwnedFd> {
    let (reader, writer) = io::pipe()?;
    std::mem::forget(writer);
    Ok(reader.into())
}

/// The pipes, sockets and terminals beyond the standard streams, whose other ends may wait for their
/// close. A file stays open, since a flag may name it as `/dev/fd/N`.
fn inherited_pipes() -> io::Result<Vec<RawFd>> {
    let mut pipes = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        let entry = entry?;
        if let Some(Ok(fd @ 3..)) = entry.file_name().to_str().map(str::parse)
            && let Ok(kind) = entry.path().metadata().map(|metadata| metadata.file_type())
            && (kind.is_fifo() || kind.is_socket() || kind.is_char_device())
        {
            pipes.push(fd);
        }
    }
    Ok(pipes)
}

/// Returns the child's ID in the parent, and `None` in the child.
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, the copy may do anything.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}
