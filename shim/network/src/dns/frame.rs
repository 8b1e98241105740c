//! What the two halves of the relay send each other.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

/// The guest's first byte, which says that its sockets are bound.
pub(super) const READY: u8 = b'R';

/// dockerd tries three outside servers for four seconds each.
pub(super) const QUERY_TIMEOUT: Duration = Duration::from_secs(15);

/// The longest DNS message (RFC 1035, 4.2.2).
pub(super) const MAX_MESSAGE_LEN: usize = u16::MAX as usize;

/// A query goes on as it came, since the server cuts its answers to fit UDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    Udp = 0,
    Tcp = 1,
}

/// A query, or its answer. An empty answer says that the server gave none.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub(super) transport: Transport,
    /// Who asked, in the guest. The host only copies this to the answer.
    pub(super) client: SocketAddrV4,
    pub(super) message: Vec<u8>,
}

impl Frame {
    pub(super) fn read(mut from: impl Read) -> io::Result<Self> {
        let mut header = [0; 7];
        from.read_exact(&mut header)?;
        let [transport, ip @ .., port_high, port_low] = header;
        let transport = match transport {
            0 => Transport::Udp,
            1 => Transport::Tcp,
            other => {
                let message = format!("a DNS message has the unknown transport {other}");
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
        };
        let port = u16::from_be_bytes([port_high, port_low]);
        let client = SocketAddrV4::new(Ipv4Addr::from(ip), port);
        Ok(Self { transport, client, message: read_message(from)? })
    }

    pub(super) fn write(&self, mut to: impl Write) -> io::Result<()> {
        let mut bytes = vec![self.transport as u8];
        bytes.extend(self.client.ip().octets());
        bytes.extend(self.client.port().to_be_bytes());
        write_message(&mut bytes, &self.message)?;
        to.write_all(&bytes)
    }
}

/// Reads a message that follows its length, as DNS over TCP has it.
pub(super) fn read_message(mut from: impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; 2];
    from.read_exact(&mut len)?;
    let mut message = vec![0; u16::from_be_bytes(len).into()];
    from.read_exact(&mut message)?;
    Ok(message)
}

pub(super) fn write_message(mut to: impl Write, message: &[u8]) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    to.write_all(&[&len.to_be_bytes(), message].concat())
}
