//! The counters against known numbers of exits, on a KVM with nested paging and tracepoints.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

#[path = "../bare/support/mod.rs"]
mod bare;
mod exact;
mod gaps;
#[path = "../linux/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "these tests use a part")]
mod guests;
mod linux;
mod means;

turnstile_lab::needs!(EmulatedHost);

use turnstile::Stats;
use turnstile::stats::Counts;
use turnstile_bare::Step;
use turnstile_bare::step::{Provocation, Provoke};

fn provoke(by: Provocation, count: u64) -> Step {
    Step::Provoke(Provoke { by, count, ..Provoke::default() })
}

fn reason(stats: &Stats, name: &str) -> u64 {
    count(stats.exits.by_reason.as_ref().unwrap_or_else(|| panic!("{:?}", stats.unavailable)), name)
}

fn region(stats: &Stats, name: &str) -> u64 {
    stats.ept_violations.as_ref().unwrap_or_else(|| panic!("{:?}", stats.unavailable)).by_region
        [name]
}

fn count(counts: &Counts, name: &str) -> u64 {
    counts.get(name).copied().unwrap_or(0)
}
