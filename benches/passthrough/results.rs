//! The figures that come of a row's trials.

use serde::Serialize;
use turnstile_harness::rounds::Series;
use turnstile_harness::stats::mean;
use turnstile_study::passthrough::{BLOCK_READ, Row, Trial};

pub type Results = Series<Row, Trial>;

/// What a trial is charged, in seconds.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cost {
    /// The mean time to the workload, with the pool filled beforehand.
    Start,
    /// The mean time to the workload if the VMs had had to wait for the whole fill.
    StartAfterFill,
    /// The CPU time of a VM, and its share of the pool's.
    CpuWithFill,
}

/// The share of what passthrough adds to the row `against` that all four changes remove.
#[derive(Serialize)]
pub struct Removal {
    pub against: &'static str,
    pub cost: Cost,
    pub percent_by_round: Vec<f64>,
}

impl Cost {
    pub const ALL: [Self; 3] = [Self::Start, Self::StartAfterFill, Self::CpuWithFill];

    fn of(self, trial: &Trial) -> Option<f64> {
        let start = mean(trial.times(BLOCK_READ))?;
        let fill = trial.fill.as_ref();
        Some(match self {
            Self::Start => start,
            Self::StartAfterFill => start + fill.map_or(0.0, |fill| fill.wall_s),
            Self::CpuWithFill => {
                let vms: f64 = trial.vms.iter().map(|vm| vm.cpu_s).sum();
                (vms + fill.map_or(0.0, |fill| fill.cpu_s)) / trial.vms.len() as f64
            }
        })
    }
}

/// When each VM of each round was done with `stage`.
pub fn times(results: &Results, stage: &str) -> Vec<f64> {
    results.valid_trials().iter().flat_map(|trial| trial.times(stage)).collect()
}

/// What each round cost.
pub fn rounds(results: &Results, cost: Cost) -> Vec<f64> {
    results.valid_trials().iter().filter_map(|trial| cost.of(trial)).collect()
}

/// What passthrough added to each round of the row `name`, against the same round without it.
pub fn added(rows: &[Results], name: &str, cost: Cost) -> Vec<f64> {
    let find = |name| rows.iter().find(|it| it.contender.name == name);
    let Some(with) = find(name).filter(|it| it.contender.has_device) else { return Vec::new() };
    let Some(without) = find(with.contender.base()) else { return Vec::new() };
    let pairs = rounds(with, cost).into_iter().zip(rounds(without, cost));
    pairs.map(|(with, without)| with - without).collect()
}

/// Leaves out a comparison that lacks a row, or in some round of which `against` added nothing.
pub fn removals(rows: &[Results]) -> Vec<Removal> {
    let mut removals = Vec::new();
    for against in ["plain", "ch"] {
        for cost in Cost::ALL {
            let ours = added(rows, "all", cost);
            let theirs = added(rows, against, cost);
            if ours.is_empty() || theirs.is_empty() || theirs.iter().any(|it| *it <= 0.0) {
                continue;
            }
            let percents =
                ours.iter().zip(theirs).map(|(ours, theirs)| 100.0 * (1.0 - ours / theirs));
            removals.push(Removal { against, cost, percent_by_round: percents.collect() });
        }
    }
    removals
}
