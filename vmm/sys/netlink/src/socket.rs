//! Requests and replies over netlink(7), for any of its protocols.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

// From linux/netlink.h.
const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLMSG_MIN_TYPE: u16 = 0x10;
const NLM_F_REQUEST: u16 = 0x1;
pub(crate) const NLM_F_ACK: u16 = 0x4;
const NLM_F_DUMP_INTR: u16 = 0x10;
const NLM_F_DUMP: u16 = 0x300;

/// A connection to the network namespace in which it was opened, which it keeps alive. Only one
/// thread may use it at a time.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    sequence: AtomicU32,
}

/// A netlink message without its header.
pub struct Message {
    /// The header's `nlmsg_type`.
    pub kind: u16,
    /// The bytes after the header.
    pub payload: Vec<u8>,
}

impl Socket {
    /// `None` is rtnetlink(7).
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let fd = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        Ok(Self { fd, sequence: AtomicU32::new(1) })
    }

    /// Sends a request with these `NLM_F_*` flags, and waits for its acknowledgement.
    pub fn request(&self, request: &Message, flags: u16) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | flags)?;
        Ok(())
    }

    /// Lists everything of a kind, and starts again if the list changes meanwhile.
    pub fn dump(&self, request: &Message) -> io::Result<Vec<Message>> {
        loop {
            match self.exchange(request, NLM_F_DUMP) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }

    pub(crate) fn exchange(&self, request: &Message, flags: u16) -> io::Result<Vec<Message>> {
        let sequence = self.sequence.fetch_add(1, Ordering::Relaxed);
        self.send(request, flags, sequence)?;
        let mut replies = Vec::new();
        let mut has_changed = false;
        loop {
            let datagram = self.receive()?;
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                // struct nlmsghdr
                let len = u32::from_ne_bytes(field(rest, 0)?) as usize;
                let kind = u16::from_ne_bytes(field(rest, 4)?);
                let flags = u16::from_ne_bytes(field(rest, 6)?);
                let is_ours = u32::from_ne_bytes(field(rest, 8)?) == sequence;
                let payload = rest.get(HEADER_LEN..len).ok_or(io::ErrorKind::InvalidData)?;
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
                if !is_ours {
                    continue;
                }
                has_changed |= flags & NLM_F_DUMP_INTR != 0;
                if kind >= NLMSG_MIN_TYPE {
                    replies.push(Message { kind, payload: payload.into() });
                } else if kind == NLMSG_ERROR || kind == NLMSG_DONE {
                    // Both start with a negative error number, or 0.
                    return match i32::from_ne_bytes(field(payload, 0)?) {
                        code @ ..0 => Err(io::Error::from_raw_os_error(-code)),
                        _ if has_changed => Err(io::ErrorKind::Interrupted.into()),
                        _ => Ok(replies),
                    };
                }
            }
        }
    }

    fn send(&self, request: &Message, flags: u16, sequence: u32) -> io::Result<()> {
        let len = u32::try_from(HEADER_LEN + request.payload.len()).map_err(io::Error::other)?;
        let mut bytes = len.to_ne_bytes().to_vec();
        bytes.extend(request.kind.to_ne_bytes());
        bytes.extend((NLM_F_REQUEST | flags).to_ne_bytes());
        bytes.extend(sequence.to_ne_bytes());
        bytes.resize(HEADER_LEN, 0);
        bytes.extend(&request.payload);
        retry_on_intr(|| send(&self.fd, &bytes, SendFlags::empty()))?;
        Ok(())
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        // A NIC describes all of its virtual functions in one message, so no fixed size will do.
        let measure = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, len) = retry_on_intr(|| recv(&self.fd, &mut [0; 0], measure))?;
        let mut datagram = vec![0; len];
        retry_on_intr(|| recv(&self.fd, &mut datagram[..], RecvFlags::empty()))?;
        Ok(datagram)
    }
}

/// The `N` bytes at `offset` in a struct of the kernel's.
pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> io::Result<[u8; N]> {
    let field = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    Ok(*field.ok_or(io::ErrorKind::InvalidData)?)
}
