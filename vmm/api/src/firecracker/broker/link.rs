//! The messages between the broker and the VM's process, and that process's end of their socket.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};
use turnstile_sys::descriptors::{receive_message, send_message};

use crate::firecracker::Answer;
use crate::firecracker::config::Config;
use crate::http::Request;

/// The broker has held a request to `--http-api-max-payload-size` already.
const MAX_REQUEST_LEN: usize = u32::MAX as usize;

const MAX_REPLY_LEN: usize = 1 << 20;

/// What the VM's process says while it works on a request.
#[derive(Serialize, Deserialize)]
pub(super) enum FromVm {
    /// The configuration as JSON. It is sent once, before the guest runs.
    Started(String),
    /// Asks for the file that the request names.
    Open,
    /// Asks for a snapshot's state file to be written, with this state of the machine.
    WriteState(Vec<u8>),
    Done(Answer),
}

/// The broker's reply to a message that asks for something.
pub(super) type Reply = Result<(), String>;

/// The way to the broker.
pub struct BrokerLink(UnixStream);

impl BrokerLink {
    /// `socket` leads to [`serve`](super::serve), and is readable while a request waits.
    pub fn new(socket: UnixStream) -> Self {
        Self(socket)
    }

    pub(in crate::firecracker) fn next_request(&self) -> io::Result<Request> {
        Ok(receive_message(&self.0, MAX_REQUEST_LEN)?.0)
    }

    pub(in crate::firecracker) fn answer(&self, answer: Answer) -> io::Result<()> {
        send_message(&self.0, &FromVm::Done(answer), &[])
    }

    pub(in crate::firecracker) fn announce_start(&self, config: &Config) -> io::Result<()> {
        send_message(&self.0, &FromVm::Started(serde_json::to_string(config)?), &[])
    }

    /// The image, the tap, the connection or the memory file that the request in hand names.
    pub(in crate::firecracker) fn open(&self) -> io::Result<File> {
        self.ask(&FromVm::Open)?.ok_or_else(|| io::Error::other("the broker has sent no file"))
    }

    pub(in crate::firecracker) fn write_state(&self, machine: Vec<u8>) -> io::Result<()> {
        self.ask(&FromVm::WriteState(machine)).map(drop)
    }

    fn ask(&self, message: &FromVm) -> io::Result<Option<File>> {
        send_message(&self.0, message, &[])?;
        let (reply, mut fds) = receive_message::<Reply>(&self.0, MAX_REPLY_LEN)?;
        reply.map_err(io::Error::other)?;
        Ok(fds.pop().map(File::from))
    }
}
