//! Waits for descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// Waits until a read of one of `fds` would not block, and says of which. After `timeout` all are
/// false. A signal handler starts the wait anew.
pub fn wait_readable<const N: usize>(
    fds: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    // A timeout that does not fit is as good as none.
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut polled = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
    Ok(polled.map(|fd| !fd.revents().is_empty()))
}

/// Whether a read of `fd` would return at once.
pub fn is_readable(fd: impl AsFd) -> bool {
    matches!(wait_readable([fd.as_fd()], Some(Duration::ZERO)), Ok([true]))
}
