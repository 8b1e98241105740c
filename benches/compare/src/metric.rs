//! What trials measure.

use turnstile_harness::rounds::Series;
use turnstile_harness::stats::Spread;

use crate::contender::Contender;

/// A column of results, known by its heading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metric {
    pub heading: &'static str,
    pub more_is_better: bool,
}

/// What one trial found. What it could not measure is left out.
pub type Readings = Vec<(Metric, f64)>;

/// One contender's trials of one experiment.
pub type Row<'a> = Series<&'a Contender, Readings>;

pub const EXITS: Metric = Metric::cost("Exits");
/// The share of a trial in which a hypervisor below the host kept its CPUs.
pub const STOLEN: Metric = Metric::cost("Stolen %");
/// The share of a window in which the instruction clock had nothing to count, and followed real time.
pub const IDLE: Metric = Metric::cost("Idle %");

impl Metric {
    pub const fn gain(heading: &'static str) -> Self {
        Self { heading, more_is_better: true }
    }

    pub const fn cost(heading: &'static str) -> Self {
        Self { heading, more_is_better: false }
    }

    pub fn of(self, row: &Row<'_>) -> Option<Spread> {
        row.spread(|readings| readings.iter().find(|it| it.0 == self).map(|it| it.1))
    }
}
