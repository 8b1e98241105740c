//! Signals by number, for which neither the standard library nor rustix has a safe form.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};

/// Signals that are read from a descriptor in place of being delivered.
pub struct SignalFd(File);

impl SignalFd {
    /// Blocks `signals` in this thread. Every other thread of the process must block them too.
    pub fn catch(signals: &[c_int]) -> io::Result<Self> {
        let set = set_of(signals);
        change_mask(libc::SIG_BLOCK, &set);
        // SAFETY: `set` is initialised.
        let fd = unsafe { libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// Waits for a signal, and returns its number.
    pub fn next(&self) -> io::Result<c_int> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.0).read_exact(&mut info)?;
        // The signal's number is the first field.
        Ok(c_int::from_ne_bytes([info[0], info[1], info[2], info[3]]))
    }
}

impl AsFd for SignalFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Unblocks every signal in a child, which would otherwise keep its parent's mask across `exec`.
pub fn unblock_all() {
    change_mask(libc::SIG_SETMASK, &set_of(&[]));
}

/// Runs `work` with every signal blocked. The threads that it starts inherit that mask.
pub fn blocked_during<T>(work: impl FnOnce() -> T) -> T {
    let mut all = set_of(&[]);
    // SAFETY: the call writes one set.
    unsafe { libc::sigfillset(&raw mut all) };
    let previous = change_mask(libc::SIG_SETMASK, &all);
    let result = work();
    change_mask(libc::SIG_SETMASK, &previous);
    result
}

/// Calls kill(2), which unlike rustix takes real-time signals. A target that has ended is no error.
pub fn kill(target: c_int, signal: c_int) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    if unsafe { libc::kill(target, signal) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::ESRCH) { Ok(()) } else { Err(error) }
}

fn set_of(signals: &[c_int]) -> libc::sigset_t {
    // SAFETY: on Linux a set of zeroes is the empty set.
    let mut set = unsafe { mem::zeroed() };
    for &signal in signals {
        // SAFETY: the call changes one set.
        unsafe { libc::sigaddset(&raw mut set, signal) };
    }
    set
}

/// Returns the previous mask.
fn change_mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut previous = set_of(&[]);
    // SAFETY: the call reads one set and writes one. It fails only for an invalid `how`.
    unsafe { libc::pthread_sigmask(how, set, &raw mut previous) };
    previous
}
