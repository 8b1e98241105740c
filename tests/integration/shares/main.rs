//! Shared directories and pmem, as Linux guests use them.
//!
//! These tests need root, to keep owners, and tracepoints, to count faults. A boot takes seconds, so each
//! guest is asked several things.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

#[path = "../bare/support/mod.rs"]
mod bare;
mod coherence;
mod costs;
mod dax;
#[path = "../linux/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "these tests use a part")]
mod guests;
#[path = "../bare/root/mounts.rs"]
#[allow(dead_code, reason = "these tests use a part")]
mod host_mounts;
mod mounts;
mod pmem;
mod read_ahead;
mod roots;
mod semantics;
mod suites;
mod support;
mod trees;

turnstile_lab::needs!(EmulatedHost);
