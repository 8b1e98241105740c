//! PID 1's log, which is the guest's console.

use anyhow::{Error, Result};

pub fn warn(error: &Error) {
    eprintln!("turnstile-init: {error:#}");
}

/// Logs the failure of a step that the guest can do without.
pub fn best_effort<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(warn).ok()
}

/// Waits until the console has sent all that was written to it.
pub fn drain() {
    // The call fails only if there is no console.
    let _ = rustix::termios::tcdrain(rustix::stdio::stderr());
}
