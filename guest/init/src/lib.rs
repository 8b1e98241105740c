//! What Turnstile's PID 1 and its host share.
//!
//! PID 1 itself is this package's binary.

pub mod account;
pub mod clock;
mod filesystem;
pub mod layout;
pub mod netlink;
pub mod ports;
pub mod protocol;
pub mod setup;

pub use filesystem::FileSystem;
