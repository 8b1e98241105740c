//! The `turnstile` command with the bare-metal guest, which any KVM can run.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod boot;
mod console;
mod control;
mod counters;
mod detach;
mod durability;
mod ends;
mod faults;
mod firecracker;
mod images;
mod kernels;
mod layers;
mod limits;
mod memory;
mod pause;
mod pmem;
mod requests;
mod sandbox;
mod shares;
mod snapshot_command;
mod snapshots;
mod support;

turnstile_lab::needs!(Kvm);
