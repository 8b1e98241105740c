//! Devices of the emulated host in Linux guests, through its vfio-pci driver and its IOMMU.
//!
//! A boot takes seconds, so each guest is asked several things. With `TURNSTILE_LAB_IOMMUFD` set
//! the host has iommufd, and otherwise only type 1.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

#[path = "../bare/support/mod.rs"]
mod bare;
mod bars;
mod config;
#[path = "../linux/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "these tests use a part")]
mod guests;
mod hot_plug;
mod interface;
mod mapped_files;
mod network;
mod pool;
mod refusals;
mod start;
mod storage;
mod support;

turnstile_lab::needs!(Passthrough);
