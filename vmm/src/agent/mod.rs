//! The host's side of the agent. Whatever it replies may be a hostile guest's work.

mod command;
mod output;
mod process;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub use command::Command;
pub use output::Output;
pub use process::{Process, Usage};
use rustix::net::SendFlags;
use turnstile_devices::virtio::vsock::LocalListeners;
use turnstile_init::protocol::{self, Answer, CONTROL_PORT, Chore, GUEST_LIMIT, Order, VERSION};

use crate::Error;
use crate::end::EndLatch;
use crate::meter::Timeline;

pub(crate) struct Agent {
    switchboard: LocalListeners,
    control: UnixStream,
    version: OnceLock<io::Result<u32>>,
    ending: Arc<EndLatch>,
    timeline: Arc<Timeline>,
}

impl Agent {
    pub(crate) fn new(
        switchboard: LocalListeners,
        ending: Arc<EndLatch>,
        timeline: Arc<Timeline>,
    ) -> io::Result<Self> {
        let control = switchboard.expect_on(CONTROL_PORT)?;
        Ok(Self { switchboard, control, version: OnceLock::new(), ending, timeline })
    }

    /// An agent that has yet to connect finds the order waiting.
    pub(crate) fn shut_down(&self) {
        // It fails only if the VM has ended, or if the guest has stopped taking orders.
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = protocol::encode(&Order::ShutDown)
            .map(|order| rustix::net::send(&self.control, &order, flags));
    }

    pub(crate) fn spawn(&self, command: &Command) -> Result<Process, Error> {
        let mut launch = command.launch()?;
        let lost = |cause| explain_loss(&self.ending, cause);
        let mut calls = Calls { switchboard: &self.switchboard, ports: Vec::new() };
        let (port, session) = calls.expect().map_err(lost)?;
        let (stdout_port, stdout) = calls.expect().map_err(lost)?;
        let mut expect_if = |is_wanted: bool| is_wanted.then(|| calls.expect()).transpose();
        let (stdin_port, stdin) = expect_if(command.has_stdin).map_err(lost)?.unzip();
        let (stderr_port, stderr) = expect_if(command.has_own_stderr()).map_err(lost)?.unzip();
        launch.ports =
            protocol::Ports { stdin: stdin_port, stdout: stdout_port, stderr: stderr_port };

        // An order is one small write, so those of several threads do not mix.
        protocol::send(&self.control, &Order::Run(port)).map_err(lost)?;
        protocol::send(&session, &launch).map_err(lost)?;
        self.check_version()?;
        let mut process = Process::await_start(session, &launch, Arc::clone(&self.ending))?;
        (process.stdin, process.stdout, process.stderr) = (stdin, Some(stdout), stderr);
        Ok(process)
    }

    /// Returns the disks that the guest names in its answer.
    pub(crate) fn have_done(&self, chore: &Chore) -> Result<Vec<PathBuf>, Error> {
        let lost = |cause| explain_loss(&self.ending, cause);
        let mut calls = Calls { switchboard: &self.switchboard, ports: Vec::new() };
        let (port, session) = calls.expect().map_err(lost)?;
        protocol::send(&self.control, &Order::Tend(port)).map_err(lost)?;
        protocol::send(&session, chore).map_err(lost)?;
        self.check_version()?;
        let answer: Answer = protocol::receive(&session, GUEST_LIMIT).map_err(lost)?;
        let names = answer.map_err(|reason| Error::Refused { reason: printable(&reason) })?;
        // The caller may well print them, or take them for paths.
        if !names.iter().flat_map(|name| name.bytes()).all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(Error::agent("it named a disk that cannot be"));
        }
        Ok(names.iter().map(|name| Path::new("/dev").join(name)).collect())
    }

    fn check_version(&self) -> Result<(), Error> {
        let greet = || {
            protocol::receive(&self.control, GUEST_LIMIT).inspect(|_| self.timeline.mark("agent"))
        };
        match self.version.get_or_init(greet) {
            Ok(VERSION) => Ok(()),
            Ok(other) => Err(Error::agent(format!("it speaks version {other}, not {VERSION}"))),
            Err(cause) => {
                Err(explain_loss(&self.ending, io::Error::new(cause.kind(), cause.to_string())))
            }
        }
    }
}

/// The connections that one launch waits for. A launch that fails does not make them all.
struct Calls<'a> {
    switchboard: &'a LocalListeners,
    ports: Vec<u32>,
}

impl Calls<'_> {
    fn expect(&mut self) -> io::Result<(u32, UnixStream)> {
        self.switchboard.expect().inspect(|(port, _)| self.ports.push(*port))
    }
}

impl Drop for Calls<'_> {
    fn drop(&mut self) {
        self.ports.iter().for_each(|port| self.switchboard.withdraw(*port));
    }
}

/// The error for a failed exchange with the agent.
fn explain_loss(ending: &EndLatch, cause: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, UnexpectedEof};
    match (ending.get(), cause.kind()) {
        (Some(end), _) => Error::Ended(end.clone()),
        (None, BrokenPipe | ConnectionReset | UnexpectedEof) => Error::agent("it hung up"),
        (None, InvalidData) => Error::agent(format!("it sent {cause}")),
        (None, _) => Error::Host { action: "reach the guest's agent", cause },
    }
}

/// A guest's text without the characters that would steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    let replace = |character: char| match character {
        '\r' => None,
        '\n' | '\t' => Some(character),
        _ if character.is_control() => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(character),
    };
    text.chars().filter_map(replace).collect()
}
