//! What can be checked of the manual without a guest. `run/` runs its commands.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod blocks;
mod flags;
mod links;
mod page;

/// Fails with all the faults at once, so that one run shows every place to mend.
#[track_caller]
fn assert_no_faults(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}
