//! The side of a session that a subcommand has.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use turnstile::{Process, SnapshotOrigin};
use turnstile_api::control::{find_socket, open_session};
use turnstile_sys::descriptors::receive_message;
use turnstile_sys::frame;

use super::protocol::{self, Description, MAX_MESSAGE_BYTES, NamedFiles, Reply, Request};
use crate::failure::{self, Failure};

/// How long a VM may take to describe itself, before it counts as one that does not answer.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Session {
    id: String,
    socket: UnixStream,
}

fn no_such_vm(id: &str) -> Failure {
    let message = format!("no running VM has the ID {id}; `turnstile ps` lists yours");
    Failure { status: failure::NO_SUCH_VM, message }
}

impl Session {
    pub fn open(id: &str) -> Result<Self, Failure> {
        let path = find_socket(id).ok_or_else(|| no_such_vm(id))?;
        let socket = open_session(&path, None).map_err(|error| lost(id, &error))?;
        Ok(Self { id: id.into(), socket })
    }

    /// Asks the VM at this control socket what it is.
    pub fn describe(path: &Path) -> io::Result<Description> {
        let socket = open_session(path, Some(DESCRIBE_TIMEOUT))?;
        frame::send(&socket, &Request::Describe)?;
        let reply: Reply<Description> = frame::receive(&socket, MAX_MESSAGE_BYTES)?;
        reply.map_err(|failure| io::Error::other(failure.message))
    }

    pub fn send(&self, message: &impl Serialize) -> Result<(), Failure> {
        self.check(frame::send(&self.socket, message))
    }

    /// Waits for an answer, and fails as the VM's process has if that is the answer.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        self.check(frame::receive::<Reply<T>>(&self.socket, MAX_MESSAGE_BYTES))?
    }

    pub fn receive_process(&self) -> Result<Process, Failure> {
        self.check(protocol::receive_process(&self.socket))
    }

    pub fn receive_origin(&self) -> Result<SnapshotOrigin, Failure> {
        let ((), mut fds) = self.check(receive_message(&self.socket, 0))?;
        let file = fds.pop().ok_or_else(|| frame::malformed("a file is missing"));
        self.check(file.and_then(|file| SnapshotOrigin::unseal(&file.into())))
    }

    pub fn send_files(&self, files: &NamedFiles) -> Result<(), Failure> {
        self.check(protocol::send_files(&self.socket, files))
    }

    pub fn receive_files(&self) -> Result<NamedFiles, Failure> {
        self.check(protocol::receive_files(&self.socket))
    }

    /// Waits until the VM's process has closed the connection, or has exited.
    pub fn wait_for_close(self) -> Result<(), Failure> {
        match io::copy(&mut &self.socket, &mut io::sink()) {
            Err(error) if !is_hang_up(&error) => Err(lost(&self.id, &error)),
            _ => Ok(()),
        }
    }

    fn check<T>(&self, outcome: io::Result<T>) -> Result<T, Failure> {
        outcome.map_err(|error| lost(&self.id, &error))
    }
}

fn lost(id: &str, error: &io::Error) -> Failure {
    let action = format!("reach the VM {id}");
    if is_hang_up(error) {
        Failure::host(&action, "it has ended")
    } else {
        Failure::host(&action, error)
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof)
}
