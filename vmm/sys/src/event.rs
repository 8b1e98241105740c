//! Eventfds, by which threads and KVM wake each other.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

/// A non-blocking eventfd.
#[derive(Debug)]
pub struct Event(EventFd);

impl Event {
    /// Makes an event that has not been raised.
    pub fn new() -> io::Result<Self> {
        EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map(Self)
    }

    /// Makes the descriptor readable.
    pub fn raise(&self) {
        // The one possible failure is a full counter, and that is raised already.
        let _ = self.0.write(1);
    }

    /// Clears the event, and returns how often it had been raised.
    pub fn take(&self) -> u64 {
        self.0.read().unwrap_or(0)
    }

    /// The descriptor, to poll.
    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` owns the descriptor for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }

    /// The event as rust-vmm's crates take it.
    pub fn eventfd(&self) -> &EventFd {
        &self.0
    }
}

/// Takes an eventfd that another process made, and makes it non-blocking.
impl TryFrom<OwnedFd> for Event {
    type Error = io::Error;

    fn try_from(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        // SAFETY: the descriptor is open, and has no other owner.
        Ok(Self(unsafe { EventFd::from_raw_fd(fd.into_raw_fd()) }))
    }
}
