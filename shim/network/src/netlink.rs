//! Requests and replies over netlink(7), which is rtnetlink(7) unless another protocol is named.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REPLACE,
    NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
pub(crate) use netlink_packet_route::RouteNetlinkMessage as Message;
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

/// A connection to the network namespace in which it was opened, which it keeps alive.
#[derive(Debug)]
pub(crate) struct Netlink {
    socket: OwnedFd,
    sequence: u32,
}

/// A message of a protocol other than rtnetlink, without its header.
#[derive(Clone)]
pub(crate) struct RawMessage {
    pub(crate) kind: u16,
    pub(crate) payload: Vec<u8>,
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Self::open_protocol(None)
    }

    fn open_protocol(protocol: Option<Protocol>) -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        Ok(Self { socket, sequence: 0 })
    }

    /// The list is empty if the kernel lacks the protocol, or the part of it that is asked.
    pub(crate) fn dump_if_supported(
        protocol: Protocol,
        request: RawMessage,
    ) -> io::Result<Vec<RawMessage>> {
        match Self::open_protocol(Some(protocol)).and_then(|mut netlink| netlink.dump(request)) {
            // nfnetlink answers EINVAL for a subsystem that it cannot load.
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) =>
            {
                Ok(Vec::new())
            }
            result => result,
        }
    }

    /// Changes or deletes something that exists.
    pub(crate) fn change(&mut self, request: Message) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK).map(drop)
    }

    /// Fails with `EEXIST` if it is there already.
    pub(crate) fn create(&mut self, request: Message) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub(crate) fn create_or_replace(&mut self, request: Message) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    /// Adds a route behind any others to the same destination.
    pub(crate) fn append(&mut self, request: Message) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | NLM_F_CREATE | NLM_F_APPEND).map(drop)
    }

    /// Lists everything of a kind, and starts again if the list changes meanwhile.
    pub(crate) fn dump<M>(&mut self, request: M) -> io::Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable + Clone,
    {
        loop {
            match self.exchange(request.clone(), NLM_F_DUMP) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }

    fn exchange<M>(&mut self, request: M, flags: u16) -> io::Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.send(request, flags)?;
        let (mut replies, mut consistent) = (Vec::new(), true);
        loop {
            let datagram = self.receive()?;
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let reply = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
                let len = (reply.header.length as usize).next_multiple_of(4);
                rest = rest.get(len..).unwrap_or_default();
                if reply.header.sequence_number != self.sequence {
                    continue;
                }
                consistent &= reply.header.flags & NLM_F_DUMP_INTR == 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(message) => replies.push(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Done(_) if !consistent => {
                        return Err(io::ErrorKind::Interrupted.into());
                    }
                    NetlinkPayload::Done(_) | NetlinkPayload::Error(_) => return Ok(replies),
                    _ => {}
                }
            }
        }
    }

    fn send(&mut self, request: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        self.sequence += 1;
        let mut message =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
        message.header.flags = NLM_F_REQUEST | flags;
        message.header.sequence_number = self.sequence;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        retry_on_intr(|| send(&self.socket, &bytes, SendFlags::empty()))?;
        Ok(())
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        // A NIC describes all of its virtual functions in one message, so no fixed size will do.
        let measure = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, len) = retry_on_intr(|| recv(&self.socket, &mut [0; 0], measure))?;
        let mut datagram = vec![0; len];
        retry_on_intr(|| recv(&self.socket, &mut datagram[..], RecvFlags::empty()))?;
        Ok(datagram)
    }
}

impl NetlinkSerializable for RawMessage {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for RawMessage {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self { kind: header.message_type, payload: payload.into() })
    }
}
