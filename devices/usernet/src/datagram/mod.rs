//! Flows of UDP and of pings.

mod dns;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::rc::Rc;
use std::time::{Duration, Instant};

use dns::Lookup;
use smoltcp::wire::Icmpv4Packet;

use crate::firewall::{self, Destination};
use crate::flow::{BATCH, FlowKey, Io, Next, Protocol};
use crate::link::Link;
use crate::packet::{self, Unreachable};
use crate::poller::Token;

/// The least that RFC 4787 allows.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct DatagramFlow {
    key: FlowKey,
    peer: Peer,
    last_active: Instant,
}

enum Peer {
    /// A UDP or ping socket, connected so that nobody else can reach the guest through it.
    Connected(UdpSocket),
    NameServers(Lookup),
    /// A client of a published port.
    Client {
        listener: Rc<UdpSocket>,
        address: SocketAddr,
    },
}

impl DatagramFlow {
    /// A flow that the guest has begun.
    pub fn open(
        io: &Io,
        (key, token): (FlowKey, Token),
        destinations: Vec<Destination>,
    ) -> io::Result<Self> {
        let first = destinations.first().ok_or(io::ErrorKind::PermissionDenied)?;
        let peer = if firewall::is_dns(&key) {
            Peer::NameServers(Lookup::new(token, destinations, io.now))
        } else {
            Peer::Connected(first.connect(&io.poller, token)?.into())
        };
        Ok(Self { key, peer, last_active: io.now })
    }

    /// A flow that a client at `address` has begun, through a published port.
    pub fn accept(
        key: FlowKey,
        listener: Rc<UdpSocket>,
        address: SocketAddr,
        now: Instant,
    ) -> Self {
        Self { key, peer: Peer::Client { listener, address }, last_active: now }
    }

    pub fn last_active(&self) -> Instant {
        self.last_active
    }

    pub fn send_to_host(&mut self, io: &mut Io, payload: &[u8]) {
        self.last_active = io.now;
        let sent = match &mut self.peer {
            Peer::Connected(socket) => socket.send(payload),
            Peer::Client { listener, address } => listener.send_to(payload, *address),
            Peer::NameServers(lookup) => return lookup.ask(io, payload),
        };
        // A full buffer loses the datagram, as a router's would.
        if let Err(error) = sent
            && error.kind() != io::ErrorKind::WouldBlock
        {
            refuse(&mut io.link, &self.key, payload, &error);
        }
    }

    pub fn send_to_guest(&mut self, io: &mut Io, payload: &[u8]) {
        self.last_active = io.now;
        match self.key.protocol {
            Protocol::Ping => packet::send_echo_reply(&mut io.link, &self.key, payload),
            _ => packet::send_udp(&mut io.link, &self.key, payload),
        }
    }

    /// Passes on what the host's socket has for the guest, by way of `buffer`.
    pub fn service(&mut self, io: &mut Io, buffer: &mut [u8]) -> Next {
        for _ in 0..BATCH {
            let expiry = self.last_active + IDLE_TIMEOUT;
            let received = match &mut self.peer {
                _ if io.now >= expiry => return Next::Done,
                Peer::NameServers(lookup) => return lookup.service(io, &self.key, buffer),
                Peer::Client { .. } => return Next::Wait(Some(expiry)),
                Peer::Connected(_) if io.link.is_blocked() => {
                    return Next::WaitForLink(Some(expiry));
                }
                Peer::Connected(socket) => socket.recv(buffer),
            };
            match received {
                Ok(len) => self.send_to_guest(io, &buffer[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Next::Wait(Some(expiry));
                }
                Err(error) => refuse(&mut io.link, &self.key, &[], &error),
            }
        }
        Next::Again
    }
}

/// Tells the guest that its datagram, with `payload` if that is known, has not arrived.
pub(crate) fn refuse(link: &mut Link, key: &FlowKey, payload: &[u8], error: &io::Error) {
    log::debug!("{key} has failed: {error}");
    let why = match (error.kind(), key.protocol) {
        (io::ErrorKind::PermissionDenied, _) => Unreachable::Prohibited,
        (_, Protocol::Ping) => Unreachable::Host,
        // Linux does not tell a UDP socket of an unreachable host.
        _ => Unreachable::Port,
    };
    let sequence = match Icmpv4Packet::new_checked(payload) {
        Ok(echo) if key.protocol == Protocol::Ping => echo.echo_seq_no(),
        _ => 0,
    };
    packet::send_unreachable(link, key, why, sequence.into());
}
