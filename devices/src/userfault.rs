//! Three uses of userfaultfd: to hear of the first access to a page and hold that access up, to have
//! the host map no page but those that are touched, and to let another process supply the RAM.
//!
//! The `userfaultfd` crate is not used, because it takes libclang to build.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{_IO, _IOR, _IOWR, Ioctl};
use linux_raw_sys::general::{
    _UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WAKE, UFFD_API, UFFD_FEATURE_EVENT_REMOVE,
    UFFD_FEATURE_WP_ASYNC, UFFD_PAGEFAULT_FLAG_WRITE, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_MISSING, UFFDIO_REGISTER_MODE_WP, USERFAULTFD_IOC, uffd_msg, uffdio_api,
    uffdio_range, uffdio_register,
};
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::GuestRam;

const NEW: Ioctl = _IO(USERFAULTFD_IOC, 0);
const API: Ioctl = _IOWR::<uffdio_api>(USERFAULTFD_IOC, _UFFDIO_API);
const REGISTER: Ioctl = _IOWR::<uffdio_register>(USERFAULTFD_IOC, _UFFDIO_REGISTER);
pub(crate) const WAKE: Ioctl = _IOR::<uffdio_range>(USERFAULTFD_IOC, _UFFDIO_WAKE);

const FLAGS: UserfaultfdFlags = UserfaultfdFlags::CLOEXEC.union(UserfaultfdFlags::NONBLOCK);

/// Watches one range of this process's addresses.
pub(crate) struct Userfault {
    fd: OwnedFd,
    start: u64,
}

/// An access that waits for [`Userfault::wake`].
pub(crate) struct Fault {
    /// Where the page starts in the watched range.
    pub offset: u64,
    pub is_write: bool,
}

impl Userfault {
    /// Watches `len` bytes of untouched anonymous memory. KVM's accesses are the kernel's, and to hear
    /// of those takes `CAP_SYS_PTRACE`, `vm.unprivileged_userfaultfd` or access to `/dev/userfaultfd`.
    pub fn watch(start: *mut u8, len: u64) -> io::Result<Self> {
        let watcher = Self { fd: for_kernel_faults()?, start: start.addr() as u64 };
        let range = uffdio_range { start: watcher.start, len };
        let mode = UFFDIO_REGISTER_MODE_MISSING.into();
        // SAFETY: each request gets its own structure.
        unsafe {
            ioctl(&watcher.fd, API, uffdio_api { api: UFFD_API.into(), features: 0, ioctls: 0 })?;
            ioctl(&watcher.fd, REGISTER, uffdio_register { range, mode, ioctls: 0 })?;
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
        unsafe { ioctl(&self.fd, WAKE, range) }
    }
}

/// While this lives, a fault on a file behind the guest's RAM maps that one page. Linux would otherwise
/// map 16 or more around it, and its page map could not say which were touched.
#[derive(Debug)]
pub struct ExactFaults {
    _fd: OwnedFd,
}

impl ExactFaults {
    /// Takes Linux 6.7, and no privilege. No page is ever write-protected, and no access is held up.
    pub fn start(ram: &GuestRam) -> io::Result<Self> {
        let flags = FLAGS | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        // SAFETY: the descriptor is never used to fill a page.
        let fd = unsafe { userfaultfd(flags) }?;
        register(&fd, ram, UFFD_FEATURE_WP_ASYNC, UFFDIO_REGISTER_MODE_WP)?;
        Ok(Self { _fd: fd })
    }
}

/// A userfaultfd whose reader must fill each page of the untouched `ram`, and hears of those that
/// are discarded. Accesses wait for as long as any process has it open.
pub fn delegate_faults(ram: &GuestRam) -> io::Result<OwnedFd> {
    let fd = for_kernel_faults()?;
    register(&fd, ram, UFFD_FEATURE_EVENT_REMOVE, UFFDIO_REGISTER_MODE_MISSING)?;
    Ok(fd)
}

fn register(fd: &OwnedFd, ram: &GuestRam, features: u32, mode: u32) -> io::Result<()> {
    let api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
    // SAFETY: the request takes this structure.
    unsafe { ioctl(fd, API, api) }?;
    for span in ram.spans(0..ram.page_count()) {
        let range = uffdio_range { start: span.host.addr() as u64, len: span.byte_len() as u64 };
        // SAFETY: the request takes this structure.
        unsafe { ioctl(fd, REGISTER, uffdio_register { range, mode: mode.into(), ioctls: 0 }) }?;
    }
    Ok(())
}

fn for_kernel_faults() -> io::Result<OwnedFd> {
    // SAFETY: only the guest's memory is registered with it, into which Rust holds no reference.
    unsafe { userfaultfd(FLAGS) }.or_else(|_| from_device())
}

/// # Safety
///
/// `request` must take a pointer to a `T`.
unsafe fn ioctl<T>(fd: &OwnedFd, request: Ioctl, mut argument: T) -> io::Result<()> {
    // SAFETY: the caller vouches for the type.
    match unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut argument) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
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
