//! The vsock device between a fake guest and real Unix sockets.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod calls;
mod ends;
mod hostile;
mod process;
mod restore;
mod rig;
mod streams;
mod suspend;
