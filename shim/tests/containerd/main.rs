//! The shim under a real containerd, driven by `ctr` and `crictl`.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod cri;
mod daemon;
mod devices;
mod faults;
mod kills;
mod kubelet_volumes;
mod network;
mod output;
mod parity;
mod pods;
mod start;
mod tasks;
mod templates;
mod volumes;

turnstile_lab::needs!(Passthrough);
