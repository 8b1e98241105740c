//! The network device on a real tap. Each test makes a network namespace, which needs root.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod frames;
mod host;
mod hostile;
mod macvtap;
mod metadata;
mod open;
mod queues;
mod rig;
#[path = "../support/mod.rs"]
mod support;
mod suspend;
mod waiting;

turnstile_lab::needs!(EmulatedHost);
