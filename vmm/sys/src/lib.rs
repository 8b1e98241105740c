//! What Turnstile's crates need of Linux: the sandbox, threads, sockets and child processes.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod child;
pub mod child_log;
mod context;
pub mod descriptors;
mod event;
mod fork;
mod launcher;
mod poll;
mod random;
pub mod reexec;
pub mod sandbox;
pub mod socket;
mod spawn;
mod sync;
pub mod threads;
mod usage;

pub use child::ChildGuard;
pub use context::{ActionError, Context};
pub use event::Event;
pub use fork::in_forked_child;
pub use poll::{is_readable, wait_readable};
pub use random::random_bytes;
pub use spawn::{catch_panic, spawn};
pub use sync::{lock, read, write};
pub use turnstile_frame as frame;
pub use usage::ThreadUsage;
