//! What a paper says, and whether a run bears it out.

use turnstile_harness::stats::{SMALLEST_CHANGE, figure};

use crate::stack::Stack;
use crate::summary::Summary;

const UNJUDGED: &str = "cannot be judged on this host";

pub struct Claim {
    pub text: &'static str,
    /// The paper's figure.
    pub paper: &'static str,
    is_about_times: bool,
    find: fn(&Summary<'_>) -> Finding,
}

/// This run's figure in words, and whether the claim holds by it.
pub type Finding = Option<(String, bool)>;

impl Claim {
    pub const fn of_times(
        text: &'static str,
        paper: &'static str,
        find: fn(&Summary<'_>) -> Finding,
    ) -> Self {
        Self { text, paper, is_about_times: true, find }
    }

    /// Emulation changes no count, nor whether a cost grows with the size of a table.
    pub const fn of_counts(
        text: &'static str,
        paper: &'static str,
        find: fn(&Summary<'_>) -> Finding,
    ) -> Self {
        Self { text, paper, is_about_times: false, find }
    }

    /// This run's figure, and the verdict.
    pub fn judge(&self, summary: &Summary<'_>) -> (String, &'static str) {
        let has_real_times =
            !summary.results.host.emulated && summary.trials().any(|it| it.job.round > 1);
        let Some((found, holds)) = (self.find)(summary) else {
            return ("Not measured".into(), UNJUDGED);
        };
        if self.is_about_times && !has_real_times {
            return (found, UNJUDGED);
        }
        (found, if holds { "holds" } else { "differs" })
    }
}

impl Summary<'_> {
    /// Judges the ratio of one stack's figure to another's.
    pub fn against(
        &self,
        [stack, base]: [&Stack; 2],
        [case, figure]: [&str; 2],
        holds: fn(f64) -> bool,
    ) -> Finding {
        let ratio = self.median(stack, case, figure)? / self.median(base, case, figure)?;
        times(ratio, base, holds)
    }
}

pub fn times(ratio: f64, base: impl std::fmt::Display, holds: impl FnOnce(f64) -> bool) -> Finding {
    if ratio.is_finite() {
        Some((format!("{}× {base}", figure(ratio)), holds(ratio)))
    } else {
        None
    }
}

pub fn exceeds(first: f64, second: f64, unit: &str) -> Finding {
    Some((format!("{} against {}{unit}", figure(first), figure(second)), is_above(first, second)))
}

pub fn is_above(first: f64, second: f64) -> bool {
    first > second * (1.0 + SMALLEST_CHANGE)
}

pub fn is_more(ratio: f64) -> bool {
    is_above(ratio, 1.0)
}

pub fn is_less(ratio: f64) -> bool {
    is_above(1.0, ratio)
}

pub fn is_level(ratio: f64) -> bool {
    !is_more(ratio) && !is_less(ratio)
}
