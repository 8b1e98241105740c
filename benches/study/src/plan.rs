//! The order of a run's trials.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::experiments::{Case, Experiment};
use crate::settings::Settings;
use crate::stack::Stack;

/// One trial's place in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub study: String,
    pub stack: Stack,
    pub case: String,
    /// From 1.
    pub round: u32,
}

/// Those that the user has not left out.
pub fn cases(experiment: &Experiment, settings: &Settings) -> Vec<Case> {
    let mut cases = (experiment.cases)(settings);
    let is_named = |case: &Case| settings.cases.iter().any(|text| case.name.contains(text));
    cases.retain(|case| settings.cases.is_empty() || is_named(case));
    cases
}

/// The stacks of one case run next to each other, and each round starts with another, so that a
/// drift in the host's speed favours none.
pub fn jobs<'a>(study: &str, cases: &'a [Case], stacks: &[Stack]) -> Vec<(Job, &'a Case)> {
    let mut jobs = Vec::new();
    for round in 1..=cases.iter().map(|it| it.rounds).max().unwrap_or(0) {
        for case in cases.iter().filter(|it| round <= it.rounds) {
            let order = stacks.iter().cycle().skip(round as usize - 1).take(stacks.len());
            jobs.extend(order.filter(|it| (case.fits)(it)).cloned().map(|stack| {
                (Job { study: study.into(), stack, case: case.name.clone(), round }, case)
            }));
        }
    }
    jobs
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}, {}, round {}", self.study, self.stack, self.case, self.round)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiments::file_io::EXPERIMENT;
    use crate::settings::Size;

    #[test]
    fn rounds_are_interleaved_and_leave_out_what_does_not_apply() {
        let cases = cases(&EXPERIMENT, &Settings::new(&[], Size::Full));
        let jobs = jobs("s", &cases, &[Stack::Host, Stack::Blk]);
        let count = |stack: &Stack, text| {
            jobs.iter().filter(|(it, _)| it.stack == *stack && it.case.contains(text)).count()
        };
        assert_eq!([Stack::Host, Stack::Blk].map(|it| count(&it, "")), [120 + 4, 180 + 8]);
        assert_eq!([Stack::Host, Stack::Blk].map(|it| count(&it, "guest-profile")), [0, 4]);
        assert_eq!(
            [0, 1, 112].map(|index| jobs[index].0.to_string()),
            [
                "s: host, read 4 KiB, round 1",
                "s: blk, read 4 KiB, round 1",
                "s: blk, read 4 KiB, round 2"
            ]
        );
    }
}
