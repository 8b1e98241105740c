//! The connections of `--vsock`, each joined to a stream of the side channel for either direction.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use turnstile_emulator::{Mux, Stream};
use turnstile_sys::lock;

use super::Message;
use crate::failure::Failure;

/// The streams of one connection. Each side adds its sink before the message that lets the other add
/// the source.
#[derive(Clone, Copy)]
pub struct Streams {
    pub to_guest: Stream,
    pub from_guest: Stream,
}

impl Streams {
    /// The streams of the connection that the outer process makes by this call.
    pub fn of_call(call: u64) -> Self {
        Self::starting_at(call * 8)
    }

    /// The streams of the guest's connection with this number, far from those of any call.
    pub fn of_guest(number: u32) -> Self {
        Self::starting_at((1 << 62) + u64::from(number) * 2)
    }

    fn starting_at(first: u64) -> Self {
        Self { to_guest: Stream::Numbered(first), from_guest: Stream::Numbered(first + 1) }
    }
}

/// Held while a connection may still have data of the guest's.
type Token = Option<Arc<Sender<()>>>;

/// One side's ends of all connections.
pub struct Connections {
    mux: Mux<Message>,
    is_outer: bool,
    /// Every token is a copy of this, and the channel closes with the last of them.
    token: Mutex<Token>,
    tokens_gone: Mutex<Receiver<()>>,
}

impl Connections {
    pub fn new(mux: Mux<Message>, is_outer: bool) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self {
            mux,
            is_outer,
            token: Mutex::new(Some(Arc::new(sender))),
            tokens_gone: receiver.into(),
        }
    }

    /// How many connections the guest can still send on.
    pub fn count(&self) -> usize {
        lock(&self.token).as_ref().map_or(0, |token| Arc::strong_count(token) - 1)
    }

    /// Writes to `socket` what the other side sends.
    pub fn add_sink(&self, streams: Streams, socket: &UnixStream) -> io::Result<()> {
        let stream = if self.is_outer { streams.from_guest } else { streams.to_guest };
        let token = if self.is_outer { lock(&self.token).clone() } else { None };
        let ended = socket.try_clone()?;
        self.mux.add_sink(stream, socket.try_clone()?, move |_| {
            // The call fails only if the other end has gone.
            let _ = ended.shutdown(Shutdown::Write);
            drop(token);
        });
        Ok(())
    }

    /// Sends the other side what comes from `socket`. Without one, the other's sink is only ended.
    pub fn add_source(&self, streams: Streams, socket: Option<UnixStream>) {
        let stream = if self.is_outer { streams.to_guest } else { streams.from_guest };
        let _token = if self.is_outer { None } else { lock(&self.token).clone() };
        match socket {
            Some(socket) => self.mux.add_source(stream, Source { socket, _token }),
            None => self.mux.add_source(stream, io::empty()),
        }
    }

    /// Once the guest has ended, waits until this side has passed on all that it sent.
    pub fn flush(&self, timeout: Duration) -> Result<(), Failure> {
        lock(&self.token).take();
        if lock(&self.tokens_gone).recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            let cause = "a program did not read it within --stop-timeout";
            return Err(Failure::host("deliver all that the guest sent by vsock", cause));
        }
        Ok(())
    }
}

/// The sink keeps the socket open, so only a shutdown tells the writer that nobody reads any more.
struct Source {
    socket: UnixStream,
    _token: Token,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buffer)
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        // The call fails only if the other end has gone.
        let _ = self.socket.shutdown(Shutdown::Read);
    }
}
