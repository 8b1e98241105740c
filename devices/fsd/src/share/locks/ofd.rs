//! The host's open file description locks. Unlike its other `fcntl` locks they belong to a
//! descriptor, so one process can hold them for many owners.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use super::ranges::{END_OF_FILE, Lock, LockKind};

/// Fails with `EAGAIN` if another has a lock in the way.
pub(super) fn set(fd: &OwnedFd, lock: &Lock) -> io::Result<()> {
    call(fd, libc::F_OFD_SETLK, lock).map(drop)
}

/// Returns a lock that is in the way of `wanted`, or one of the kind `Unlock`.
pub(super) fn test(fd: &OwnedFd, wanted: &Lock) -> io::Result<Lock> {
    let found = call(fd, libc::F_OFD_GETLK, wanted)?;
    let first = found.l_start.cast_unsigned();
    let last = match found.l_len {
        0 => END_OF_FILE,
        len => first + len.cast_unsigned() - 1,
    };
    Ok(Lock { kind: LockKind::from_raw(found.l_type.into())?, first, last, pid: 0 })
}

fn call(fd: &OwnedFd, command: i32, lock: &Lock) -> io::Result<libc::flock> {
    let len = if lock.last == END_OF_FILE { 0 } else { lock.last - lock.first + 1 };
    let mut argument = libc::flock {
        l_type: lock.kind.as_raw().try_into().map_err(io::Error::other)?,
        l_whence: 0,
        l_start: lock.first.cast_signed(),
        l_len: len.cast_signed(),
        l_pid: 0,
    };
    // SAFETY: both commands read and write one `flock`, and nothing else.
    match unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut argument) } {
        0 => Ok(argument),
        _ => Err(io::Error::last_os_error()),
    }
}
