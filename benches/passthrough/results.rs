//! The figures that come of a row's trials, and the targets.

use serde::Serialize;
use turnstile_harness::rounds::Series;
use turnstile_harness::stats::{Spread, mean};
use turnstile_study::passthrough::{BLOCK_READ, Row, Trial};

pub type Results = Series<Row, Trial>;

/// The rows that the targets are computed from.
pub const TARGET_ROWS: [&str; 5] = ["none", "plain", "all", "ch-none", "ch"];

/// How much time passthrough may add with all four changes, as a share of what it adds elsewhere.
#[derive(Serialize)]
pub struct Target {
    pub against: &'static str,
    pub most_percent: f64,
    /// The outcome is absent if a row is, or if the other row added no time.
    pub percent: Option<f64>,
    pub percent_by_round: Vec<f64>,
    pub is_met: Option<bool>,
}

/// When each VM of each round was done with `stage`.
pub fn times(results: &Results, stage: &str) -> Vec<f64> {
    results.valid_trials().iter().flat_map(|trial| trial.times(stage)).collect()
}

/// Each round's mean time to the workload.
pub fn rounds(results: &Results) -> Vec<f64> {
    results.valid_trials().iter().filter_map(|trial| mean(trial.times(BLOCK_READ))).collect()
}

/// What passthrough added to each round of the row `name`, against the same round without it.
pub fn added(rows: &[Results], name: &str) -> Vec<f64> {
    let find = |name| rows.iter().find(|it| it.contender.name == name);
    let Some(with) = find(name).filter(|it| it.contender.has_device) else { return Vec::new() };
    let without = find(with.contender.base()).map(rounds).unwrap_or_default();
    rounds(with).iter().zip(without).map(|(with, without)| with - without).collect()
}

pub fn targets(rows: &[Results]) -> [Target; 2] {
    let share =
        |(ours, theirs): (f64, f64)| if theirs > 0.0 { Some(100.0 * ours / theirs) } else { None };
    let median = |name| Some(Spread::of(added(rows, name))?.median);
    let targets = [("plain", "plain passthrough", 10.0), ("ch", "Cloud Hypervisor", 25.0)];
    targets.map(|(name, against, most_percent)| {
        let by_round = added(rows, "all").into_iter().zip(added(rows, name)).filter_map(share);
        let percent = median("all").zip(median(name)).and_then(share);
        let is_met = percent.map(|percent| percent <= most_percent);
        Target { against, most_percent, percent, percent_by_round: by_round.collect(), is_met }
    })
}
