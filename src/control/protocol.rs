//! The messages of a session. Each is one frame, and each answer is a [`Reply`].
//!
//! A change here needs a new number in the path that `turnstile_api::control` upgrades.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use turnstile::Process;
use turnstile_sys::descriptors::{receive_message, send_message};
use turnstile_sys::frame::malformed;

use crate::args::CommandArgs;
use crate::failure::Failure;
use crate::terminal::Size;

/// Room for the longest command that a guest takes.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub type Reply<T> = Result<T, Failure>;

/// Files of a snapshot, each with its name in the folder.
pub type NamedFiles = Vec<(String, File)>;

/// The first message of a session, which is the client's.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The answer is a [`Description`].
    Describe,
    /// An empty answer is followed by [`send_process`].
    Exec(Exec),
    /// There is no answer. The connection closes when the VM's process exits.
    Stop {
        /// How long the guest may take, if not its `--stop-timeout`.
        timeout: Option<Duration>,
    },
    /// The answer names the files to make, and is followed by the sealed configuration. The client
    /// sends the files. An empty answer is then
    /// followed by the files that the snapshot keeps from earlier ones. The client sends an empty
    /// message once the snapshot is in place, and waits for the connection to close.
    Snapshot(SaveOptions),
}

/// What does not change while a VM runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    pub pid: u32,
    pub started: SystemTime,
    pub cpus: u32,
    pub memory_mib: u64,
    pub command: Vec<String>,
    pub is_detached: bool,
    pub is_emulated: bool,
    pub has_agent: bool,
}

/// A process to start beside the VM's own.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exec {
    pub args: CommandArgs,
    /// The size of the process's terminal, if it is to have one.
    pub size: Option<Size>,
    pub merges_output: bool,
}

#[derive(Clone, Copy, Debug, clap::Args, Serialize, Deserialize)]
pub struct SaveOptions {
    /// Write only the memory that has changed since the VM's last snapshot, and link to the rest
    #[arg(long)]
    pub diff: bool,

    /// End the VM once the snapshot is in place. The guest runs no further
    #[arg(long)]
    pub stop: bool,
}

/// Hands over the sockets of a process that has started.
pub fn send_process(socket: &UnixStream, process: &Process) -> io::Result<()> {
    let streams = [&process.stdin, &process.stdout, &process.stderr];
    let mut fds = vec![process.as_fd()];
    fds.extend(streams.into_iter().flatten().map(AsFd::as_fd));
    send_message(socket, &streams.map(Option::is_some), &fds)
}

pub fn receive_process(socket: &UnixStream) -> io::Result<Process> {
    let (are_present, fds) = receive_message::<[bool; 3]>(socket, MAX_MESSAGE_BYTES)?;
    let mut sockets = fds.into_iter().map(UnixStream::from);
    let mut next = || sockets.next().ok_or_else(|| malformed("a stream is missing"));
    let mut process = Process::from_session(next()?)?;
    let streams = [&mut process.stdin, &mut process.stdout, &mut process.stderr];
    for (stream, is_present) in streams.into_iter().zip(are_present) {
        if is_present {
            *stream = Some(next()?);
        }
    }
    Ok(process)
}

/// Each file has a message of its own, since one message holds only so many descriptors.
pub fn send_files(socket: &UnixStream, files: &NamedFiles) -> io::Result<()> {
    for (name, file) in files {
        send_message(socket, &Some(name), &[file.as_fd()])?;
    }
    send_message(socket, &None::<String>, &[])
}

pub fn receive_files(socket: &UnixStream) -> io::Result<NamedFiles> {
    let mut files = Vec::new();
    while let (Some(name), mut fds) = receive_message(socket, MAX_MESSAGE_BYTES)? {
        let file = fds.pop().ok_or_else(|| malformed("a file is missing"))?;
        files.push((name, file.into()));
    }
    Ok(files)
}
