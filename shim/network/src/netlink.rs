//! The messages of `netlink-packet-route`, over the netlink socket that PID 1 uses too.

use std::io;

use netlink_packet_core::{
    Emitable, NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, ParseableParametrized,
};
pub(crate) use netlink_packet_route::RouteNetlinkMessage as Message;
use rustix::net::Protocol;
pub(crate) use turnstile_netlink::Message as RawMessage;
use turnstile_netlink::Socket;

/// An rtnetlink(7) connection to the network namespace in which it was opened.
#[derive(Debug)]
pub(crate) struct Netlink(Socket);

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Socket::open(None).map(Self)
    }

    /// Changes or deletes something that exists.
    pub(crate) fn change(&self, request: Message) -> io::Result<()> {
        self.0.request(&encode(&request), 0)
    }

    /// Adds something, and fails with `EEXIST` if it is there already.
    pub(crate) fn create(&self, request: Message) -> io::Result<()> {
        self.0.request(&encode(&request), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub(crate) fn create_or_replace(&self, request: Message) -> io::Result<()> {
        self.0.request(&encode(&request), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Adds a route behind any others to the same destination.
    pub(crate) fn append(&self, request: Message) -> io::Result<()> {
        self.0.request(&encode(&request), NLM_F_CREATE | NLM_F_APPEND)
    }

    /// Lists everything of a kind.
    pub(crate) fn dump(&self, request: Message) -> io::Result<Vec<Message>> {
        let decode = |reply: &RawMessage| {
            Message::parse_with_param(&reply.payload[..], reply.kind).map_err(io::Error::other)
        };
        self.0.dump(&encode(&request))?.iter().map(decode).collect()
    }
}

/// Lists everything of a kind in another protocol than rtnetlink. The list is empty if the kernel
/// lacks the protocol, or the part of it that is asked.
pub(crate) fn dump_if_supported(
    protocol: Protocol,
    request: &RawMessage,
) -> io::Result<Vec<RawMessage>> {
    match Socket::open(Some(protocol)).and_then(|socket| socket.dump(request)) {
        // nfnetlink answers EINVAL for a subsystem that it cannot load.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) =>
        {
            Ok(Vec::new())
        }
        result => result,
    }
}

fn encode(message: &Message) -> RawMessage {
    RawMessage { kind: message.message_type(), payload: to_bytes(message) }
}

pub(crate) fn to_bytes(part: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}
