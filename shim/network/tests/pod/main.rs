//! Pods' networks on a real kernel, in namespaces that each test makes. That needs root.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod cni;
mod dns;
mod join;
mod loopback;
mod plan;
mod policy;
mod refresh;
mod rig;

turnstile_lab::needs!(Passthrough);
