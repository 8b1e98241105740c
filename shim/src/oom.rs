//! Steers the kernel's out-of-memory killer.

use std::io;

use rustix::fs::{Mode, OFlags, open};

/// Sets this process's `oom_score_adj`. Only system calls are made, so this may follow a `fork`.
pub fn set_score(adjustment: &str) -> io::Result<()> {
    let file = open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, adjustment.as_bytes())?;
    Ok(())
}
