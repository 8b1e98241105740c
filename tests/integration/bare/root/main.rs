//! The bare-metal guest where it takes root, or a host that is thrown away.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod block_devices;
#[path = "../firecracker/client.rs"]
#[allow(dead_code, reason = "these tests use a part")]
mod client;
mod file_systems;
mod firecracker;
mod havoc;
mod kvm_access;
mod memory_failure;
mod mounts;
mod stored;
#[path = "../support/mod.rs"]
mod support;

turnstile_lab::needs!(EmulatedHost);
