//! Buffers outside the guest's RAM: in a DAX window, or in pmem.
//!
//! A guest that writes from a mapped file makes them. vhost-user tells a server nothing of such
//! memory, so the parent copies for it, through a file that both hold. The copies are system
//! calls, which fail where a load or a store would raise SIGBUS.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use rustix::net::{RecvFlags, SendFlags};
use vm_memory::{ByteValued, VolatileSlice};

/// The most that the parent copies at once.
const LONGEST_COPY: usize = 1 << 20;

const FROM_GUEST: u64 = 0;
const TO_GUEST: u64 = 1;

/// The direction, the guest-physical address and the length.
type Request = [u64; 3];

/// What a guest can address besides its RAM: DAX windows and pmem.
pub trait DeviceMemory: Send + 'static {
    /// The VMM's mapping of `len` bytes at a guest-physical address. Only system calls touch it,
    /// so it may be read-only, inaccessible or past the end of a file.
    fn slice(&self, address: u64, len: usize) -> Option<VolatileSlice<'_>>;
}

/// Tells the server that its requests will be answered.
pub(crate) fn announce(socket: &UnixStream) -> io::Result<()> {
    answer(socket, true)
}

/// The parent's half. Returns when the server is gone.
pub(crate) fn lend(mut socket: &UnixStream, bounce: &File, memory: &dyn DeviceMemory) {
    let mut request = Request::default();
    while socket.read_exact(ByteValued::as_mut_slice(&mut request)).is_ok()
        && answer(socket, copy(request, bounce, memory).is_some()).is_ok()
    {}
}

fn answer(socket: &UnixStream, copied: bool) -> io::Result<()> {
    Ok(rustix::net::send(socket, &[copied.into()], SendFlags::NOSIGNAL).map(drop)?)
}

fn copy(request: Request, bounce: &File, memory: &dyn DeviceMemory) -> Option<()> {
    let [direction, address, len] = request;
    let len = usize::try_from(len).ok().filter(|&len| len <= LONGEST_COPY)?;
    let slice = memory.slice(address, len)?;
    let guard = slice.ptr_guard_mut();
    // SAFETY: the kernel stays within the slice, which is volatile memory.
    let done = unsafe {
        match direction {
            FROM_GUEST => libc::pwrite(bounce.as_raw_fd(), guard.as_ptr().cast(), slice.len(), 0),
            _ => libc::pread(bounce.as_raw_fd(), guard.as_ptr().cast(), slice.len(), 0),
        }
    };
    (usize::try_from(done) == Ok(len)).then_some(())
}

/// The server's half.
pub(crate) struct Borrower(Mutex<Channel>);

struct Channel {
    socket: UnixStream,
    bounce: File,
    attended: bool,
}

impl Borrower {
    pub fn new(socket: UnixStream, bounce: File) -> Self {
        Self(Mutex::new(Channel { socket, bounce, attended: false }))
    }

    pub fn read(&self, address: u64, out: &mut [u8]) -> io::Result<()> {
        let mut channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        channel.ask([FROM_GUEST, address, out.len() as u64])?;
        channel.bounce.read_exact_at(out, 0)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let mut channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        channel.bounce.write_all_at(bytes, 0)?;
        channel.ask([TO_GUEST, address, bytes.len() as u64])
    }
}

impl Channel {
    fn ask(&mut self, request: Request) -> io::Result<()> {
        let mut copied = [0];
        self.attended =
            self.attended || rustix::net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT).is_ok();
        if self.attended {
            self.socket.write_all(ByteValued::as_slice(&request))?;
            self.socket.read_exact(&mut copied)?;
        }
        if copied == [1] { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
    }
}
