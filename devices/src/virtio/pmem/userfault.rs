//! A userfaultfd, through which a thread hears of the first access to a page and holds that access up.
//!
//! The `userfaultfd` crate is not used, because it takes libclang to build.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{_IO, _IOR, _IOWR, Ioctl};
use linux_raw_sys::general::{
    _UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WAKE, UFFD_API, UFFD_PAGEFAULT_FLAG_WRITE,
    UFFDIO_REGISTER_MODE_MISSING, USERFAULTFD_IOC, uffd_msg, uffdio_api, uffdio_range,
    uffdio_register,
};
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

const NEW: Ioctl = _IO(USERFAULTFD_IOC, 0);
const API: Ioctl = _IOWR::<uffdio_api>(USERFAULTFD_IOC, _UFFDIO_API);
const REGISTER: Ioctl = _IOWR::<uffdio_register>(USERFAULTFD_IOC, _UFFDIO_REGISTER);
pub(super) const WAKE: Ioctl = _IOR::<uffdio_range>(USERFAULTFD_IOC, _UFFDIO_WAKE);

const FLAGS: UserfaultfdFlags = UserfaultfdFlags::CLOEXEC.union(UserfaultfdFlags::NONBLOCK);

/// Watches one range of this process's addresses.
pub(super) struct Userfault {
    fd: OwnedFd,
    start: u64,
}

/// An access that waits for [`Userfault::wake`].
pub(super) struct Fault {
    /// Where the page starts in the watched range.
    pub offset: u64,
    pub is_write: bool,
}

impl Userfault {
    /// Watches `len` bytes of untouched anonymous memory. KVM's accesses are the kernel's, and to hear
    /// of those takes `CAP_SYS_PTRACE`, `vm.unprivileged_userfaultfd` or access to `/dev/userfaultfd`.
    pub fn watch(start: *mut u8, len: u64) -> io::Result<Self> {
        // SAFETY: the descriptor is never used to fill a page.
        let fd = unsafe { userfaultfd(FLAGS) }.or_else(|_| from_device())?;
        let watcher = Self { fd, start: start.addr() as u64 };
        let range = uffdio_range { start: watcher.start, len };
        let mode = UFFDIO_REGISTER_MODE_MISSING.into();
        // SAFETY: each request gets its own structure.
        unsafe {
            watcher.ioctl(API, uffdio_api { api: UFFD_API.into(), features: 0, ioctls: 0 })?;
            watcher.ioctl(REGISTER, uffdio_register { range, mode, ioctls: 0 })?;
        }
        Ok(watcher)
    }

    /// Returns the next access that waits, if there is one.
    pub fn next_fault(&self) -> io::Result<Option<Fault>> {
        let mut message = [[0; 8]; size_of::<uffd_msg>() / 8];
        match rustix::io::read(&self.fd, message.as_flattened_mut()) {
            Ok(_) => {}
            Err(Errno::AGAIN) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        }
        // No other event was asked for, and a page fault's arguments are its flags and its address.
        let arguments = &message[offset_of!(uffd_msg, arg) / 8..];
        let flags = u64::from_ne_bytes(arguments[0]);
        let address = u64::from_ne_bytes(arguments[1]);
        let is_write = flags & u64::from(UFFD_PAGEFAULT_FLAG_WRITE) != 0;
        Ok(Some(Fault { offset: address - self.start, is_write }))
    }

    /// Has the accesses that wait in `range` try again.
    pub fn wake(&self, range: &Range<u64>) -> io::Result<()> {
        let range = uffdio_range { start: self.start + range.start, len: range.end - range.start };
        // SAFETY: the request takes this structure.
        unsafe { self.ioctl(WAKE, range) }
    }

    /// # Safety
    ///
    /// `request` must take a pointer to a `T`.
    unsafe fn ioctl<T>(&self, request: Ioctl, mut argument: T) -> io::Result<()> {
        // SAFETY: the caller vouches for the type.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), request, &raw mut argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn from_device() -> io::Result<OwnedFd> {
    let device = File::open("/dev/userfaultfd")?;
    // SAFETY: the request takes flags, and returns a new descriptor.
    unsafe {
        match libc::ioctl(device.as_raw_fd(), NEW, FLAGS.bits()) {
            fd @ 0.. => Ok(OwnedFd::from_raw_fd(fd)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
