//! The processor and the keyboard, as a guest of a few instructions sees them.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod guest;
mod keyboard;
mod templates;

turnstile_lab::needs!(Kvm);
