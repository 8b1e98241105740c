//! A TCP connection of the guest's, joined to one of the host's.

mod buffers;
mod device;
mod guest;
mod host;

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

pub(crate) use buffers::BufferSize;
use guest::GuestSocket;
use host::{Half, HostSocket};
use rustix::event::epoll::EventFlags;
use smoltcp::socket::tcp::State;
use smoltcp::wire::{TcpControl, TcpRepr, TcpSeqNumber};

use crate::firewall::{Destination, FAILOVER_TIMEOUT, STREAM_EVENTS};
use crate::flow::{FlowKey, Io, Next};
use crate::link::Link;
use crate::packet::{self, Unreachable};
use crate::poller::Token;

/// How long a client of a published port waits for a guest that does not answer at all.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection that has moved no data for this long gives its buffers' pages back.
const RELEASE_DELAY: Duration = Duration::from_secs(1);

/// A guest forgets a connection a minute after closing it, without a word. So one that it has
/// half-closed, and that has been quiet for this long, is probed.
const PROBE_INTERVAL: Duration = Duration::from_secs(75);

pub(crate) struct Connection {
    key: FlowKey,
    guest: GuestSocket,
    host: HostSocket,
    size: BufferSize,
    connecting: Option<Connecting>,
    /// The sequence number of the guest's SYN, if the guest opened the connection.
    initial_sequence: Option<TcpSeqNumber>,
    /// When the connection was made, or last moved data.
    last_active: Instant,
    has_used_buffers: bool,
    is_reset_by_guest: bool,
}

/// The guest's SYN waits while the host connects.
struct Connecting {
    syn: TcpRepr<'static>,
    token: Token,
    /// The name servers that have not been tried yet.
    fallbacks: VecDeque<Destination>,
}

impl Connection {
    /// Begins to connect for the guest, to the first of `destinations` that accepts.
    pub fn open(
        io: &mut Io,
        (key, token): (FlowKey, Token),
        syn: &TcpRepr<'_>,
        destinations: Vec<Destination>,
        size: BufferSize,
    ) -> io::Result<Self> {
        let syn = TcpRepr { payload: &[], ..*syn };
        let mut connecting = Connecting { syn, token, fallbacks: destinations.into() };
        let host = connecting.try_next(io, io::ErrorKind::PermissionDenied.into())?;
        let guest = GuestSocket::listen(key, size, io)?;
        Ok(Self {
            connecting: Some(connecting),
            initial_sequence: Some(syn.seq_number),
            ..Self::new(key, guest, host, size, io.now)
        })
    }

    /// Begins to connect to the guest, for a client of a published port.
    pub fn accept(
        io: &mut Io,
        (key, token): (FlowKey, Token),
        client: OwnedFd,
        size: BufferSize,
    ) -> io::Result<Self> {
        io.poller.add(&client, token, STREAM_EVENTS)?;
        let host = HostSocket::new(client)?;
        Ok(Self::new(key, GuestSocket::connect(key, size, io)?, host, size, io.now))
    }

    fn new(
        key: FlowKey,
        guest: GuestSocket,
        host: HostSocket,
        size: BufferSize,
        now: Instant,
    ) -> Self {
        Self {
            key,
            guest,
            host,
            size,
            connecting: None,
            initial_sequence: None,
            last_active: now,
            has_used_buffers: false,
            is_reset_by_guest: false,
        }
    }

    pub fn buffer_size(&self) -> BufferSize {
        self.size
    }

    /// Whether `syn` opens another connection, which shows that the guest has forgotten this one.
    pub fn is_replaced_by(&self, syn: &TcpRepr<'_>) -> bool {
        self.initial_sequence != Some(syn.seq_number)
    }

    pub fn on_event(&mut self, flags: EventFlags) {
        self.host.on_event(flags);
    }

    /// Takes `segment`, which is what the IP packet `bytes` holds.
    pub fn receive(&mut self, io: &mut Io, bytes: &[u8], segment: &TcpRepr<'_>) {
        if self.connecting.is_some() || self.is_reset_by_guest {
            return;
        }
        let was_open = self.guest.socket().is_active();
        self.guest.receive(io, bytes, segment);
        self.is_reset_by_guest =
            segment.control == TcpControl::Rst && was_open && !self.guest.socket().is_active();
    }

    /// Does all that can be done now.
    pub fn service(&mut self, io: &mut Io) -> Next {
        if let Some(next) = self.finish_connecting(io) {
            return next;
        }
        let has_written = self.host.write_from(self.guest.socket());
        if self.is_reset_by_guest {
            return Next::Done;
        }
        if self.host.read_into(self.guest.socket()) || has_written {
            self.last_active = io.now;
            self.has_used_buffers = true;
        }
        let quiet_deadline = self.tend_while_quiet(io.now);
        let is_sent = self.guest.transmit(io);
        if self.must_abort(io.now, is_sent) {
            self.guest.abort(io);
            return Next::Done;
        }
        if !is_sent {
            return Next::WaitForLink(quiet_deadline);
        }
        if self.host.output == Half::Ended && !self.guest.socket().is_open() {
            self.host.close_cleanly();
            return Next::Done;
        }
        Next::Wait(quiet_deadline.into_iter().chain(self.guest.timer()).min())
    }

    /// Passes on what a guest that has gone had sent. Returns whether that is done.
    pub fn drain(&mut self, buffer: &mut [u8]) -> bool {
        if self.connecting.is_some() {
            return true;
        }
        self.host.discard_input(buffer);
        self.host.write_from(self.guest.socket());
        match self.host.output {
            Half::Failed => return true,
            Half::Ended => self.host.close_cleanly(),
            Half::Ready | Half::Waiting => {}
        }
        !self.guest.socket().can_recv() && self.host.is_flushed()
    }

    /// Returns `None` once the host's side is connected.
    fn finish_connecting(&mut self, io: &mut Io) -> Option<Next> {
        let connecting = self.connecting.as_mut()?;
        let error = match self.host.connect_result() {
            Some(Ok(())) => {
                let syn = connecting.syn;
                self.connecting = None;
                let packet = packet::tcp_packet([self.key.guest.ip(), self.key.remote.ip()], &syn);
                self.guest.receive(io, &packet, &syn);
                return None;
            }
            Some(Err(error)) => error,
            None if connecting.fallbacks.is_empty() => return Some(Next::Wait(None)),
            None if io.now < self.last_active + FAILOVER_TIMEOUT => {
                return Some(Next::Wait(Some(self.last_active + FAILOVER_TIMEOUT)));
            }
            None => io::ErrorKind::TimedOut.into(),
        };
        match connecting.try_next(io, error) {
            Ok(host) => {
                self.host = host;
                self.last_active = io.now;
                Some(Next::Again)
            }
            Err(error) => {
                refuse(&mut io.link, &self.key, &connecting.syn, &error);
                Some(Next::Done)
            }
        }
    }

    /// Does what falls due while no data moves, and says when more will.
    fn tend_while_quiet(&mut self, now: Instant) -> Option<Instant> {
        let quiet = now.duration_since(self.last_active);
        let socket = self.guest.socket();
        let state = socket.state();
        // A probe holds a made-up byte, which a guest that lacks data would take for real.
        let may_probe = state == State::CloseWait && socket.send_queue() == 0;
        let is_probing = may_probe && quiet >= PROBE_INTERVAL;
        if is_probing != socket.keep_alive().is_some() {
            socket.set_keep_alive(is_probing.then_some(PROBE_INTERVAL.into()));
        }
        if self.has_used_buffers && quiet >= RELEASE_DELAY {
            self.has_used_buffers = !self.guest.release_buffers();
        }
        let delay = if state == State::SynSent {
            ACCEPT_TIMEOUT
        } else if self.has_used_buffers && quiet < RELEASE_DELAY {
            RELEASE_DELAY
        } else if may_probe && !is_probing {
            PROBE_INTERVAL
        } else {
            return None;
        };
        Some(self.last_active + delay)
    }

    fn must_abort(&mut self, now: Instant, is_sent: bool) -> bool {
        let socket = self.guest.socket();
        if socket.state() == State::SynSent {
            return now >= self.last_active + ACCEPT_TIMEOUT;
        }
        // What the peer sent before it failed goes first, unless the guest only writes on.
        let is_delivered =
            matches!(self.host.input, Half::Ended | Half::Failed) && socket.send_queue() == 0;
        let is_writing_on = socket.recv_queue() > socket.recv_capacity() / 2;
        self.host.output == Half::Failed && is_sent && (is_delivered || is_writing_on)
    }
}

impl Connecting {
    /// Fails with the last destination's error, which is `error` if none is left.
    fn try_next(&mut self, io: &Io, mut error: io::Error) -> io::Result<HostSocket> {
        while let Some(destination) = self.fallbacks.pop_front() {
            match destination.connect(&io.poller, self.token) {
                Ok(socket) => return HostSocket::new(socket),
                Err(cause) => error = cause,
            }
        }
        Err(error)
    }
}

/// Makes the guest's `connect` fail at once, with an error as near to `error` as can be.
pub(crate) fn refuse(link: &mut Link, key: &FlowKey, syn: &TcpRepr<'_>, error: &io::Error) {
    log::debug!("{key} has failed: {error}");
    let sequence = syn.seq_number.0.cast_unsigned();
    match error.kind() {
        io::ErrorKind::ConnectionRefused => {}
        io::ErrorKind::PermissionDenied => {
            packet::send_unreachable(link, key, Unreachable::Prohibited, sequence);
        }
        _ => packet::send_unreachable(link, key, Unreachable::Host, sequence),
    }
    // Linux only notes an ICMP error that comes while `connect` holds the socket's lock.
    packet::send_reset(link, key, syn);
}
