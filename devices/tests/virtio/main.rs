//! Real devices behind real transports, driven by a fake guest.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod balloon;
mod block;
mod config;
mod hinting;
mod hostile;
mod layers;
mod mapped;
mod mem;
mod on_vcpu;
mod rig;
mod rng;
#[path = "../support/mod.rs"]
mod support;
mod suspend;
mod transport;
mod vhost_user_block;
