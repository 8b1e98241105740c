//! Pods' networks on a real kernel, in namespaces that each test makes. That needs root.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod cni;
mod join;
mod plan;
mod policy;
mod rig;

turnstile_lab::needs!(Passthrough);
