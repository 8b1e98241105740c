//! The command's own threads.

use std::panic;
use std::thread::{Builder, JoinHandle};

use turnstile_sys::{ActionError, Context};

/// Starts a thread, which inherits the caller's sandbox and blocked signals.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, ActionError> {
    Builder::new().name(name.into()).spawn(work).context("start a thread")
}

/// Waits for `thread`, and passes its panic on.
pub fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
}
