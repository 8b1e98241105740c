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
use serde::Serialize;
use turnstile_devices::virtio::vsock::LocalListeners;
use turnstile_init::protocol::{
    self, CONTROL_PORT, DeviceReply, DeviceRequest, GUEST_LIMIT, OLDEST_VERSION, Order, Restored,
    VERSION,
};
use turnstile_init::setup::Interface;
use turnstile_sys::{Event, frame, random_bytes};

use crate::Error;
use crate::end::EndLatch;
use crate::meter::Timeline;

pub(crate) struct Agent {
    listeners: LocalListeners,
    control: UnixStream,
    version: OnceLock<io::Result<u32>>,
    ending: Arc<EndLatch>,
    timeline: Arc<Timeline>,
    /// Raised as each command starts and as it is seen to end, if anybody watches.
    commands: OnceLock<Arc<Event>>,
}

impl Agent {
    pub(crate) fn new(
        listeners: LocalListeners,
        ending: Arc<EndLatch>,
        timeline: Arc<Timeline>,
    ) -> io::Result<Self> {
        let control = listeners.expect_privileged_on(CONTROL_PORT)?;
        Ok(Self {
            listeners,
            control,
            version: OnceLock::new(),
            ending,
            timeline,
            commands: OnceLock::new(),
        })
    }

    /// An event that is raised as each command starts, and as it is seen to end.
    pub(crate) fn watch_commands(&self) -> io::Result<Arc<Event>> {
        let event = Arc::new(Event::new()?);
        Ok(Arc::clone(self.commands.get_or_init(|| event)))
    }

    /// The first order to a restored guest. Before it runs a command, the agent reseeds the kernel,
    /// sets the clock, and makes the guest's interfaces into `interfaces`.
    pub(crate) fn announce_restore(&self, interfaces: &[Interface]) -> io::Result<()> {
        let restored = Restored { seed: random_bytes()?, interfaces: interfaces.into() };
        frame::send(&self.control, &Order::Restored(restored))
    }

    /// Asks the guest to shut down. An agent that has yet to connect finds the order waiting.
    pub(crate) fn shut_down(&self) {
        // This fails only if the VM has ended, or if the guest has stopped taking orders.
        if let Err(error) = send_now(&self.control, &Order::ShutDown) {
            log::debug!("the agent takes no order to shut down: {error}");
        }
    }

    pub(crate) fn spawn(&self, command: &Command) -> Result<Process, Error> {
        let mut launch = command.launch()?;
        log::debug!("asking the agent to run {}", launch.program.display());
        let failed = |cause| exchange_error(&self.ending, cause);
        let mut expected = ExpectedConnections { listeners: &self.listeners, ports: Vec::new() };
        let (port, session) = expected.add().map_err(failed)?;
        let (stdout_port, stdout) = expected.add().map_err(failed)?;
        let (stdin_port, stdin) = expected.add_if(command.has_stdin).map_err(failed)?.unzip();
        let (stderr_port, stderr) =
            expected.add_if(command.has_own_stderr()).map_err(failed)?.unzip();
        launch.ports =
            protocol::Ports { stdin: stdin_port, stdout: stdout_port, stderr: stderr_port };

        self.send_order(&Order::Run(port), &session, &launch)?;
        let mut process = Process::await_start(session, &launch, Arc::clone(&self.ending))?;
        if let Some(commands) = self.commands.get() {
            commands.raise();
            process.on_end = Some(Arc::clone(commands));
        }
        process.stdin = stdin;
        process.stdout = Some(stdout);
        process.stderr = stderr;
        Ok(process)
    }

    /// Has the guest carry out `request`, and returns the disks that it names in its answer.
    pub(crate) fn request_device(&self, request: &DeviceRequest) -> Result<Vec<PathBuf>, Error> {
        let failed = |cause| exchange_error(&self.ending, cause);
        let mut expected = ExpectedConnections { listeners: &self.listeners, ports: Vec::new() };
        let (port, session) = expected.add().map_err(failed)?;
        self.send_order(&Order::Device(port), &session, request)?;
        let answer: DeviceReply = frame::receive(&session, GUEST_LIMIT).map_err(failed)?;
        let names = answer.map_err(|reason| Error::Refused { reason: printable(&reason) })?;
        // The caller may well print the names, or take them for paths.
        if !names.iter().flat_map(|name| name.bytes()).all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(Error::agent("it sent an invalid name of a disk"));
        }
        Ok(names.iter().map(|name| Path::new("/dev").join(name)).collect())
    }

    /// Sends `order`, and `details` on the connection that it names. Waits for an agent that has yet to connect.
    fn send_order(
        &self,
        order: &Order,
        session: &UnixStream,
        details: &impl Serialize,
    ) -> Result<(), Error> {
        let failed = |cause| exchange_error(&self.ending, cause);
        // An order is one small write, so those of several threads do not mix.
        frame::send(&self.control, order).map_err(failed)?;
        frame::send(session, details).map_err(failed)?;
        self.wait_until_connected()
    }

    pub(crate) fn wait_until_connected(&self) -> Result<(), Error> {
        let failed = |cause| exchange_error(&self.ending, cause);
        let receive_version = || {
            let version = frame::receive(&self.control, GUEST_LIMIT)?;
            log::debug!("the agent has connected, with version {version} of the protocol");
            self.timeline.mark("agent");
            Ok(version)
        };
        match self.version.get_or_init(receive_version) {
            Ok(OLDEST_VERSION..=VERSION) => Ok(()),
            Ok(other) => Err(Error::agent(format!("it speaks version {other}, not {VERSION}"))),
            Err(cause) => Err(failed(io::Error::new(cause.kind(), cause.to_string()))),
        }
    }
}

/// The connections that one order waits for. An order that fails does not make them all.
struct ExpectedConnections<'a> {
    listeners: &'a LocalListeners,
    ports: Vec<u32>,
}

impl ExpectedConnections<'_> {
    /// Returns a port for the guest to connect to, and the host's end of that connection.
    fn add(&mut self) -> io::Result<(u32, UnixStream)> {
        self.listeners.expect().inspect(|(port, _)| self.ports.push(*port))
    }

    fn add_if(&mut self, is_wanted: bool) -> io::Result<Option<(u32, UnixStream)>> {
        if is_wanted { self.add().map(Some) } else { Ok(None) }
    }
}

impl Drop for ExpectedConnections<'_> {
    fn drop(&mut self) {
        for port in &self.ports {
            self.listeners.withdraw(*port);
        }
    }
}

/// Sends a short message without waiting, so that a guest cannot hold up whoever would stop it.
fn send_now(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    rustix::net::send(socket, &frame::encode(message)?, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The error for a failed exchange with the agent.
fn exchange_error(ending: &EndLatch, cause: io::Error) -> Error {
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
