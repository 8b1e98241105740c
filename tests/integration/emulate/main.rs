//! `--emulate` and `turnstile doctor`, from the outside. These tests run on any machine.
//!
//! Each boot of the emulated host takes seconds, so a test checks all that one run can show.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failure of its test")]

mod choice;
mod command;
mod confinement;
mod console;
mod counters;
mod disks;
mod doctor;
mod ends;
#[path = "../images/job.rs"]
mod job;
mod linux;
mod log;
mod shares;
mod snapshots;
mod support;
#[path = "../images/unprivileged.rs"]
mod unprivileged;
mod user;
mod vsock;
