//! Container images, run by an ordinary user.
//!
//! A boot takes seconds, and a start from the boot cache does not. So each test asks one image many things.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod job;
mod network;
mod settings;
mod unprivileged;

turnstile_lab::needs!(EmulatedHost);
