//! What Turnstile's PID 1 shares with the host: the set-up, the protocol, and the system calls that
//! both make.
//!
//! PID 1 itself is this package's binary. It is copied into every guest, so this library takes no
//! large dependency.

pub mod account;
pub mod clock;
pub mod copy;
mod filesystem;
pub mod layout;
pub mod mount_table;
pub mod ports;
pub mod protocol;
pub mod setup;
pub mod signals;

pub use filesystem::FileSystem;
