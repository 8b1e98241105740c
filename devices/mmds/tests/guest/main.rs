//! The service as a guest sees it. Frames pass in memory, and the tests set the clock.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod api;
mod frames;
mod rig;
mod store;
mod tcp;
