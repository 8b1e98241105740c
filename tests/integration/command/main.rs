//! Commands in Linux guests, from the shell and from Rust.
//!
//! These tests need root, for owners and network namespaces. A boot takes seconds, so each guest is asked
//! several things.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod balloon;
#[path = "../bare/firecracker/client.rs"]
#[allow(dead_code, reason = "these tests use a part")]
mod client;
mod clock;
mod ends;
mod exec;
mod firecracker;
#[path = "../linux/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "these tests use a part")]
mod guests;
mod hosts;
mod jobs;
mod library;
mod network;
mod passthrough;
mod roots;
mod snapshots;
#[path = "../bare/support/socket.rs"]
#[allow(dead_code, reason = "these tests use a part")]
mod socket;
mod streams;
mod terminal;
mod vsock;

use std::ffi::OsStr;
use std::process::Command;

turnstile_lab::needs!(EmulatedHost);

/// `turnstile --rootfs ROOT FLAGS -- WORDS`, with the kernel that set-up cached.
fn turnstile(root: impl AsRef<OsStr>, flags: &[&str], words: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile"));
    command.arg("--rootfs").arg(root).args(flags).arg("--").args(words);
    command
}

fn shell(root: impl AsRef<OsStr>, flags: &[&str], script: &str) -> Command {
    turnstile(root, flags, &["sh", "-c", script])
}
