//! Real devices behind real transports, driven by a fake guest.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod block;
mod hostile;
mod mapped;
mod resize;
mod rig;
mod rng;
#[path = "../support/mod.rs"]
mod support;
mod transport;
