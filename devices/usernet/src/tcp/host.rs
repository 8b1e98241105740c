//! A connection's end on the host: a socket that reads and writes straight in smoltcp's buffers.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};
use smoltcp::socket::tcp::{RecvError, Socket};

use crate::link::bytes_in_flight;

/// The state of one direction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Half {
    /// A call may make progress.
    Ready,
    /// A call would block, until epoll reports an edge.
    Waiting,
    /// A FIN has passed.
    Ended,
    /// The connection was reset, or has timed out.
    Failed,
}

/// Dropping this resets the connection, unless [`Self::close_cleanly`] came first. So does the
/// helper's death: a stream that is cut short never looks complete.
pub(super) struct HostSocket {
    socket: OwnedFd,
    pub input: Half,
    pub output: Half,
    /// Whether a short read may hide something for which no further edge will come.
    must_read_on: bool,
    /// Whether a write has taken the error that a read would otherwise report after the data.
    was_reset: bool,
}

impl HostSocket {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        // The guest's own stack has decided when to send.
        sockopt::set_tcp_nodelay(&socket, true)?;
        // The guest's probes end in the helper, so a peer that has vanished would never be noticed.
        sockopt::set_socket_keepalive(&socket, true)?;
        let waiting = Half::Waiting;
        Ok(Self { socket, input: waiting, output: waiting, must_read_on: false, was_reset: false })
    }

    pub fn on_event(&mut self, flags: EventFlags) {
        let ends = EventFlags::ERR | EventFlags::HUP;
        // A read also stops at urgent data.
        self.must_read_on |= flags.intersects(ends | EventFlags::RDHUP | EventFlags::PRI);
        if self.input == Half::Waiting && (self.must_read_on || flags.contains(EventFlags::IN)) {
            self.input = Half::Ready;
        }
        if self.output == Half::Waiting && flags.intersects(ends | EventFlags::OUT) {
            self.output = Half::Ready;
        }
    }

    /// How `connect` has ended, or `None` while it goes on.
    pub fn connect_result(&mut self) -> Option<io::Result<()>> {
        if self.output == Half::Waiting {
            return None;
        }
        match sockopt::socket_error(&self.socket).flatten() {
            // The peer accepted, and may have sent data, before it reset the connection.
            Err(errno @ (Errno::CONNRESET | Errno::PIPE)) => {
                self.fail_output(errno);
                Some(Ok(()))
            }
            result => Some(result.map_err(Into::into)),
        }
    }

    /// Moves the peer's data into `guest`, and then its FIN. Returns whether any data moved.
    pub fn read_into(&mut self, guest: &mut Socket<'_>) -> bool {
        let before = guest.send_queue();
        while self.input == Half::Ready && guest.can_send() {
            // The socket's state has just been checked.
            let _ = guest.send(|room| (self.read(room), ()));
        }
        if self.input == Half::Ended && guest.may_send() {
            guest.close();
        }
        guest.send_queue() != before
    }

    /// Moves the data in `guest` to the peer, and then its FIN. Returns whether any data moved.
    pub fn write_from(&mut self, guest: &mut Socket<'_>) -> bool {
        let before = guest.recv_queue();
        while self.output == Half::Ready && guest.can_recv() {
            // The socket has data, so this cannot fail.
            let _ = guest.recv(|data| (self.write(data), ()));
        }
        if matches!(self.output, Half::Ready | Half::Waiting)
            && guest.peek(0) == Err(RecvError::Finished)
        {
            let result = rustix::net::shutdown(&self.socket, Shutdown::Write);
            self.output = if result.is_ok() { Half::Ended } else { Half::Failed };
        }
        guest.recv_queue() != before
    }

    /// Throws away what has arrived, so that a peer that writes before it reads on is not stuck.
    pub fn discard_input(&mut self, buffer: &mut [u8]) {
        // With this flag, TCP copies nothing. An error is one that a write will meet too.
        let _ = rustix::net::recv(&self.socket, buffer, RecvFlags::TRUNC);
    }

    /// Whether the peer has acknowledged all that was written, or never will.
    pub fn is_flushed(&self) -> bool {
        bytes_in_flight(&self.socket) == 0 || rustix::net::getpeername(&self.socket).is_err()
    }

    /// Lets the kernel go on sending once this is dropped.
    pub fn close_cleanly(&self) {
        if let Err(error) = sockopt::set_socket_linger(&self.socket, None) {
            log::warn!("a connection that has ended is reset: {error}");
        }
    }

    fn read(&mut self, room: &mut [u8]) -> usize {
        match rustix::io::read(&self.socket, &mut *room) {
            Ok(0) if !self.was_reset => self.input = Half::Ended,
            Ok(len @ 1..) => {
                if len < room.len() && !self.must_read_on {
                    self.input = Half::Waiting;
                }
                return len;
            }
            Err(Errno::AGAIN) => self.input = Half::Waiting,
            Ok(0) | Err(_) => {
                self.input = Half::Failed;
                self.output = Half::Failed;
            }
        }
        0
    }

    fn write(&mut self, data: &[u8]) -> usize {
        match rustix::net::send(&self.socket, data, SendFlags::NOSIGNAL) {
            Ok(len) => {
                if len < data.len() {
                    self.output = Half::Waiting;
                }
                return len;
            }
            Err(Errno::AGAIN) => self.output = Half::Waiting,
            Err(errno) => self.fail_output(errno),
        }
        0
    }

    fn fail_output(&mut self, errno: Errno) {
        self.output = Half::Failed;
        // Linux says `EPIPE` if the peer's FIN came before its reset.
        self.was_reset = errno != Errno::PIPE;
        self.on_event(EventFlags::ERR);
    }
}
