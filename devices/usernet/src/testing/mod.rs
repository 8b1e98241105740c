//! The helper's stack in this thread, with a clock that the test moves, under a guest that makes up
//! its frames. The only address open to that guest is one port on loopback, which this module binds.

#![allow(clippy::unwrap_used, reason = "a failure here is a finding")]

mod fuzzer;
mod rig;

pub use fuzzer::fuzz;
pub use rig::{Rig, Stream};
