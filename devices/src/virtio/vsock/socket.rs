//! The device's end of a Unix socket. Nothing here blocks or raises SIGPIPE.

use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use libc::iovec;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use turnstile_sys::socket::connect_now;

use crate::virtio::Buffers;

/// How far a writer may run ahead of its reader. `net.core.wmem_max` may allow less.
const SEND_BUFFER: usize = 512 << 10;

/// The most pieces that one system call takes.
const MAX_PIECES: usize = libc::UIO_MAXIOV as usize;

const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// The payloads of several packets, for one system call.
pub(super) struct Payloads<'a> {
    pieces: Vec<iovec>,
    buffers: PhantomData<&'a Buffers>,
}

impl<'a> Payloads<'a> {
    pub(super) fn with_capacity(pieces: usize) -> Self {
        Self { pieces: Vec::with_capacity(pieces), buffers: PhantomData }
    }

    /// Appends `range` of `buffers`. What one call cannot take is left off, as by a short transfer.
    pub(super) fn add(&mut self, buffers: &'a Buffers, range: Range<usize>) {
        buffers.append_iovecs(range, &mut self.pieces);
    }

    fn message(&self) -> libc::msghdr {
        // SAFETY: all zeroes are a message with no address, data or control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.pieces.as_ptr().cast_mut();
        message.msg_iovlen = self.pieces.len().min(MAX_PIECES) as _;
        message
    }
}

#[derive(Debug)]
pub(super) struct Socket(OwnedFd);

impl Socket {
    pub(super) fn new(fd: impl Into<OwnedFd>) -> Self {
        let socket = Self(fd.into());
        enlarge_send_buffer(&socket);
        socket
    }

    /// Fails if the listener's queue is full, since nothing would tell when it has room.
    pub(super) fn connect(path: &Path) -> io::Result<Self> {
        connect_now(path).map(Self::new)
    }

    pub(super) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self, bytes, SEND_FLAGS)?)
    }

    pub(super) fn send_from(&self, payloads: &Payloads<'_>) -> io::Result<usize> {
        let message = payloads.message();
        let flags = SEND_FLAGS.bits().cast_signed();
        // SAFETY: the pieces lie in guest memory, which the borrowed buffers keep mapped.
        let sent = unsafe { libc::sendmsg(self.0.as_raw_fd(), &raw const message, flags) };
        sent.try_into().map_err(|_| io::Error::last_os_error())
    }

    pub(super) fn peek(&self, out: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, out, RecvFlags::DONTWAIT | RecvFlags::PEEK)?.0)
    }

    pub(super) fn receive(&self, out: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, out, RecvFlags::DONTWAIT)?.0)
    }

    pub(super) fn receive_into(&self, payloads: &Payloads<'_>) -> io::Result<usize> {
        let mut message = payloads.message();
        let flags = libc::MSG_DONTWAIT;
        // SAFETY: as in `send_from`, and no Rust reference points into guest memory.
        let received = unsafe { libc::recvmsg(self.0.as_raw_fd(), &raw mut message, flags) };
        received.try_into().map_err(|_| io::Error::last_os_error())
    }

    /// Makes room for the last of the data, as far as the host allows. After a failure the
    /// data waits in this process.
    pub(super) fn make_room_for_backlog(&self) {
        let _ = net::sockopt::set_socket_send_buffer_size(self, 2 * SEND_BUFFER);
    }

    pub(super) fn shut(&self, how: Shutdown) {
        // This cannot fail on a connected Unix socket.
        let _ = net::shutdown(self, how);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    /// Closed with data unread, it would give the peer ECONNRESET in place of the end of file.
    fn drop(&mut self) {
        self.shut(Shutdown::Both);
        let mut unread = [MaybeUninit::uninit(); 16 << 10];
        while net::recv(&self.0, &mut unread, RecvFlags::DONTWAIT).is_ok_and(|(_, len)| len > 0) {}
    }
}

/// Enlarges a socket's send buffer. A failure costs speed alone.
pub(super) fn enlarge_send_buffer(socket: impl AsFd) {
    let _ = net::sockopt::set_socket_send_buffer_size(socket, SEND_BUFFER);
}
