//! Starts threads that take no signals.

use std::io;
use std::mem::MaybeUninit;
use std::thread::{self, JoinHandle};

/// Starts a thread that is born with every signal blocked.
///
/// The embedder's signals then go to its own threads, and a closed pipe or a file size limit
/// is an error code here instead of the end of the process.
pub fn spawn<T: Send + 'static>(
    name: String,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mut all = MaybeUninit::uninit();
    let mut previous = MaybeUninit::uninit();
    // SAFETY: sigfillset initialises `all` before it is read, and both sets are writable.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name).spawn(work);
    // SAFETY: the call above filled `previous`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), std::ptr::null_mut()) };
    thread
}

/// Turns a bug into an error, so that whoever waits for `work` is told.
pub fn catch_panic<E: From<io::Error>>(work: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(io::Error::other("a thread of the device panicked").into()))
}
