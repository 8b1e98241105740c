//! Makes system calls in a short-lived child process.

use std::io;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::UnshareFlags;

/// Does `work` in a child that has a copy of this process's memory and shares its descriptors, and
/// waits until the child has gone. The child gets new `namespaces`. Only the number of an error
/// comes back.
///
/// # Safety
///
/// The child has none of the other threads, so `work` must not allocate, take a lock or panic.
pub unsafe fn in_forked_child(
    namespaces: UnshareFlags,
    work: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    // A copy of the descriptors would keep open what other threads close. The child sends no
    // signal as it ends, so an embedder's own handling of children never sees it.
    let flags = libc::c_long::from(libc::CLONE_FILES) | libc::c_long::from(namespaces.bits());
    // SAFETY: without `CLONE_VM` the child goes on with its own copy of this stack.
    let id = unsafe { libc::syscall(libc::SYS_clone, flags, 0_u64, 0_u64, 0_u64, 0_u64) };
    if id < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(child) = Pid::from_raw(i32::try_from(id).map_err(io::Error::other)?) else {
        let code = work().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0);
        // SAFETY: the call ends the child, and runs none of the parent's handlers.
        unsafe { libc::_exit(code) }
    };
    let without_signal = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let ended = retry_on_intr(|| waitpid(Some(child), without_signal))?;
    match ended.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        Some(code) => Err(io::Error::from_raw_os_error(code)),
        None => Err(io::Error::other("a child process was killed, perhaps for lack of memory")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Event;

    #[test]
    fn the_child_shares_descriptors_but_not_memory_and_reports_its_error() {
        let event = Event::new().unwrap();
        let mut is_changed = false;
        let work = || {
            is_changed = true;
            event.raise();
            Ok(())
        };
        // SAFETY: the closure makes one system call.
        unsafe { in_forked_child(UnshareFlags::empty(), work) }.unwrap();
        assert_eq!((is_changed, event.take()), (false, 1));

        // SAFETY: the closure makes no call.
        let failed = unsafe {
            in_forked_child(UnshareFlags::empty(), || {
                Err(io::Error::from_raw_os_error(libc::EXDEV))
            })
        };
        assert_eq!(failed.unwrap_err().raw_os_error(), Some(libc::EXDEV));
    }
}
