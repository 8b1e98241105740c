//! Whether Turnstile has booted this guest. Studies boot the same initramfs under other monitors.
//!
//! Turnstile's I/O ports must be left alone there: another monitor may have a device at them, and
//! under QEMU on the emulated host any port access kills the process.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::cmdline::Cmdline;

static IS_TURNSTILE: AtomicBool = AtomicBool::new(false);

/// Only Turnstile names the transport on the kernel's command line.
pub fn identify(cmdline: &Cmdline) {
    IS_TURNSTILE.store(cmdline.transport.is_some(), Ordering::Relaxed);
}

pub fn is_turnstile() -> bool {
    IS_TURNSTILE.load(Ordering::Relaxed)
}
