//! What Turnstile's crates need of Linux: the sandbox, threads, sockets and child processes.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod child;
pub mod descriptors;
mod event;
mod launcher;
pub mod sandbox;
pub mod socket;
mod spawn;
mod sync;
pub mod threads;

pub use child::ChildGuard;
pub use event::Event;
pub use spawn::{catch_panic, spawn};
pub use sync::{lock, read, write};
