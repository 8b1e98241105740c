//! What a running VM serves by HTTP: its statistics, and Firecracker's API.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

pub mod control;
pub mod firecracker;
pub mod http;
