//! What every kind of flow shares. A flow is one conversation of the guest's, with its host socket.

use std::fmt;
use std::net::SocketAddr;
use std::time::Instant;

use crate::link::Link;
use crate::poller::Poller;

/// The datagrams, or the clients, that are taken from one socket before others have their turn.
pub(crate) const BATCH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Protocol {
    Tcp,
    Udp,
    /// ICMP echo, whose identifier takes the place of the guest's port.
    Ping,
}

/// A flow's two ends, as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FlowKey {
    pub protocol: Protocol,
    pub guest: SocketAddr,
    pub remote: SocketAddr,
}

impl fmt::Display for FlowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.protocol {
            Protocol::Tcp => write!(f, "TCP to {}", self.remote),
            Protocol::Udp => write!(f, "UDP to {}", self.remote),
            Protocol::Ping => write!(f, "a ping to {}", self.remote.ip()),
        }
    }
}

/// What a flow works with.
pub(crate) struct Io {
    pub link: Link,
    pub poller: Poller,
    /// The time of the last wake-up.
    pub now: Instant,
}

/// When a flow wants its next turn, apart from the events of its socket and the guest's packets.
pub(crate) enum Next {
    /// The flow is over.
    Done,
    /// The flow has more to do, after the others have had their turn.
    Again,
    /// The flow waits for this time, if any.
    Wait(Option<Instant>),
    /// The flow waits for the link to have room, or for this time.
    WaitForLink(Option<Instant>),
}
