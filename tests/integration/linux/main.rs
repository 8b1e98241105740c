//! Real Linux guests, through the `turnstile` command.
//!
//! `scripts/test` caches the kernel and the root image that these use. A boot takes seconds on the
//! emulated host, so each test asks several things of its guest.

// A helper that fails should fail its test, as the test's own code would.
#![allow(clippy::unwrap_used)]

mod boot;
mod console;
mod disks;
mod ends;
mod machine;
mod roots;
mod soak;
mod start;
mod support;

turnstile_lab::needs!(LinuxKvm);
