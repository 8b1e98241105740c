//! The helper's end of the link to the VMM. A full link makes senders wait, and loses no TCP segment.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;
use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol};

use crate::addresses::{GATEWAY_MAC, GUEST_MAC, MTU};
use crate::options::Framing;
use crate::poller::{Poller, Token};

/// `virtio_net_hdr` (virtio 1.2, 5.1.6), with `VIRTIO_NET_HDR_F_DATA_VALID` and one buffer.
const VIRTIO_HEADER: [u8; 12] = [2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

pub(crate) const MAX_DATAGRAM_BYTES: usize =
    VIRTIO_HEADER.len() + ETHERNET_HEADER_LEN + MTU as usize;

/// What each end may have in flight. Linux lowers this to `net.core.wmem_max`.
const SEND_BUFFER_BYTES: usize = 16 << 20;

/// The room for answers that fall due while the link is blocked, such as resets and ARP replies.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

/// Makes the two ends of a link.
pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (first, second) = UnixDatagram::pair()?;
    for end in [&first, &second] {
        end.set_nonblocking(true)?;
        rustix::net::sockopt::set_socket_send_buffer_size(end, SEND_BUFFER_BYTES)?;
    }
    Ok((first.into(), second.into()))
}

/// The bytes that `socket` has sent and its peer has not yet taken, or acknowledged: `SIOCOUTQ`.
pub(crate) fn bytes_in_flight(socket: impl AsFd) -> libc::c_int {
    let mut bytes = 0;
    // SAFETY: the call writes one `int`. If it fails, there is nothing to wait for.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes
}

pub(crate) struct Link {
    socket: OwnedFd,
    /// The same socket, which epoll watches for room only while the link is blocked.
    output: OwnedFd,
    is_output_watched: bool,
    header_len: usize,
    /// The datagram that is being made. Its headers are filled in once, but for the EtherType.
    outgoing: Vec<u8>,
    backlog: VecDeque<Vec<u8>>,
    backlog_bytes: usize,
    /// The bytes that were in flight when [`Self::block_until_read`] found that some were.
    stalled_at: Option<libc::c_int>,
}

impl Link {
    pub fn new(socket: OwnedFd, framing: Framing) -> io::Result<Self> {
        let header: &[u8] = if framing == Framing::Virtio { &VIRTIO_HEADER } else { &[] };
        let mut outgoing = vec![0; MAX_DATAGRAM_BYTES];
        outgoing[..header.len()].copy_from_slice(header);
        let mut frame = EthernetFrame::new_unchecked(&mut outgoing[header.len()..]);
        frame.set_src_addr(EthernetAddress(GATEWAY_MAC));
        frame.set_dst_addr(EthernetAddress(GUEST_MAC));
        Ok(Self {
            output: socket.try_clone()?,
            socket,
            is_output_watched: false,
            header_len: header.len(),
            outgoing,
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            stalled_at: None,
        })
    }

    pub fn input(&self) -> impl AsFd {
        &self.socket
    }

    /// The guest's next Ethernet frame, which may be malformed, or `None` if there is none.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // The only other error says, once, that the VMM has closed its end.
        let len = rustix::io::read(&self.socket, &mut *buffer).ok()?;
        Some(buffer.get(self.header_len..len).unwrap_or_default())
    }

    /// Sends a frame whose `len` bytes of payload, at most [`MTU`], `fill` writes. Whoever can wait
    /// asks [`Self::is_blocked`] first, and then the frame is never lost.
    pub fn send<R>(
        &mut self,
        protocol: EthernetProtocol,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        let is_blocked = self.is_blocked();
        let datagram = &mut self.outgoing[..self.header_len + ETHERNET_HEADER_LEN + len];
        let mut frame = EthernetFrame::new_unchecked(&mut datagram[self.header_len..]);
        frame.set_ethertype(protocol);
        let result = fill(frame.payload_mut());
        let must_wait = is_blocked || !try_send(&self.socket, datagram);
        if must_wait && self.backlog_bytes < MAX_BACKLOG_BYTES {
            self.backlog_bytes += datagram.len();
            self.backlog.push_back(datagram.to_vec());
        }
        result
    }

    pub fn is_blocked(&self) -> bool {
        !self.backlog.is_empty() || self.stalled_at.is_some()
    }

    /// If frames are still in the link, blocks it until the VMM takes one. A paused guest then gets
    /// no retransmissions, and their timers stop.
    pub fn block_until_read(&mut self) {
        if !self.is_blocked()
            && let bytes @ 1.. = bytes_in_flight(&self.socket)
        {
            self.stalled_at = Some(bytes);
        }
    }

    pub fn on_writable(&mut self) {
        if self.stalled_at.is_some_and(|bytes| bytes == bytes_in_flight(&self.socket)) {
            return;
        }
        self.stalled_at = None;
        while let Some(sent) = self.backlog.pop_front_if(|next| try_send(&self.socket, next)) {
            self.backlog_bytes -= sent.len();
        }
    }

    /// Asks for [`Token::LinkOutput`] if the link is blocked, and otherwise not.
    pub fn update_interest(&mut self, poller: &Poller) -> io::Result<()> {
        match (self.is_blocked(), self.is_output_watched) {
            (true, false) => {
                poller.add(&self.output, Token::LinkOutput, EventFlags::OUT | EventFlags::ET)?;
            }
            (false, true) => poller.remove(&self.output)?,
            _ => {}
        }
        self.is_output_watched = self.is_blocked();
        Ok(())
    }
}

/// Returns false if the link is full. Once the VMM has closed its end, frames go nowhere.
fn try_send(socket: &OwnedFd, datagram: &[u8]) -> bool {
    rustix::net::send(socket, datagram, SendFlags::NOSIGNAL) != Err(Errno::AGAIN)
}
