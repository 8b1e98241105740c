//! Buffers outside the guest's RAM: in a DAX window, or in pmem.
//!
//! A guest makes such buffers when it writes from a mapped file. vhost-user tells a server nothing of such
//! memory, so the parent copies for it, through a file that both hold. The copies are system
//! calls, which fail where a load or a store would raise SIGBUS.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use turnstile_devices::RemoteMemory;
use vm_memory::{ByteValued, GuestAddress, VolatileSlice};

/// The most that the parent copies at once.
const MAX_COPY_BYTES: usize = 1 << 20;

const FROM_GUEST: u64 = 0;
const TO_GUEST: u64 = 1;

/// The direction, the guest-physical address and the length.
type Request = [u64; 3];

/// What a guest can address besides its RAM: DAX windows and pmem.
pub trait DeviceMemory: Send + 'static {
    /// The VMM's mapping of `len` bytes at a guest-physical address. Only system calls touch the
    /// slice, so it may be read-only, inaccessible or past the end of a file.
    fn slice(&self, address: u64, len: usize) -> Option<VolatileSlice<'_>>;
}

/// Tells the server that its requests will be answered.
pub(crate) fn announce(socket: &UnixStream) -> io::Result<()> {
    answer(socket, true)
}

/// Copies for the server, in the parent. Returns when the server is gone.
pub(crate) fn serve(mut socket: &UnixStream, bounce: &File, memory: &dyn DeviceMemory) {
    let mut request = Request::default();
    while socket.read_exact(ByteValued::as_mut_slice(&mut request)).is_ok()
        && answer(socket, copy(request, bounce, memory)).is_ok()
    {}
}

fn answer(socket: &UnixStream, copied: bool) -> io::Result<()> {
    Ok(rustix::net::send(socket, &[copied.into()], SendFlags::NOSIGNAL).map(drop)?)
}

fn copy(request: Request, bounce: &File, memory: &dyn DeviceMemory) -> bool {
    let [direction, address, len] = request;
    let Ok(len @ ..=MAX_COPY_BYTES) = usize::try_from(len) else { return false };
    let Some(slice) = memory.slice(address, len) else { return false };
    let guard = slice.ptr_guard_mut();
    // SAFETY: the kernel stays within the slice, which is volatile memory.
    let done = unsafe {
        match direction {
            FROM_GUEST => libc::pwrite(bounce.as_raw_fd(), guard.as_ptr().cast(), slice.len(), 0),
            _ => libc::pread(bounce.as_raw_fd(), guard.as_ptr().cast(), slice.len(), 0),
        }
    };
    usize::try_from(done) == Ok(len)
}

/// The server's way to ask its parent for copies. The default has no parent, and always fails.
#[derive(Default)]
pub(crate) struct RemoteClient(Option<Mutex<Channel>>);

struct Channel {
    socket: UnixStream,
    bounce: File,
    /// Whether the parent has announced that it answers requests.
    is_served: bool,
}

impl RemoteClient {
    pub fn new(socket: UnixStream, bounce: File) -> Self {
        Self(Some(Mutex::new(Channel { socket, bounce, is_served: false })))
    }
}

impl RemoteMemory for RemoteClient {
    fn read(&self, address: GuestAddress, out: &mut [u8]) -> io::Result<()> {
        let mut channel = turnstile_sys::lock(self.0.as_ref().ok_or(Errno::FAULT)?);
        channel.ask([FROM_GUEST, address.0, out.len() as u64])?;
        channel.bounce.read_exact_at(out, 0)
    }

    fn write(&self, address: GuestAddress, bytes: &[u8]) -> io::Result<()> {
        let mut channel = turnstile_sys::lock(self.0.as_ref().ok_or(Errno::FAULT)?);
        channel.bounce.write_all_at(bytes, 0)?;
        channel.ask([TO_GUEST, address.0, bytes.len() as u64])
    }
}

impl Channel {
    fn ask(&mut self, request: Request) -> io::Result<()> {
        if !self.is_served {
            rustix::net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT)?;
            self.is_served = true;
        }
        let mut copied = [0];
        self.socket.write_all(ByteValued::as_slice(&request))?;
        self.socket.read_exact(&mut copied)?;
        if copied == [1] { Ok(()) } else { Err(Errno::FAULT.into()) }
    }
}
