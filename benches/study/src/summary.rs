//! One study's figures, and their spread over the rounds.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;
use turnstile_harness::stats::Spread;

use crate::results::{Record, Results};
use crate::rounds::Rounds;
use crate::settings::Settings;
use crate::stack::Stack;

pub struct Summary<'a> {
    pub results: &'a Results,
    pub study: &'static str,
    chosen_stacks: &'a [Stack],
    /// By stack and case.
    values: BTreeMap<(&'a Stack, &'a str), Figures<'a>>,
}

/// The values, by figure and round.
type Figures<'a> = BTreeMap<&'a str, BTreeMap<u32, f64>>;

impl<'a> Summary<'a> {
    pub fn new(results: &'a Results, study: &'static str, chosen_stacks: &'a [Stack]) -> Self {
        let mut summary = Self { results, study, chosen_stacks, values: BTreeMap::new() };
        for Record { job, outcome } in summary.trials() {
            for (name, value) in outcome.measurement().iter().flat_map(|it| &it.figures) {
                let figures = summary.values.entry((&job.stack, &job.case)).or_default();
                figures.entry(name).or_default().insert(job.round, *value);
            }
        }
        summary
    }

    pub fn settings(&self) -> &'a Settings {
        &self.results.settings
    }

    pub fn trials(&self) -> impl Iterator<Item = &'a Record> + use<'a> {
        let name = self.study;
        self.results.trials.iter().filter(move |it| it.job.study == name)
    }

    /// The stacks that have any figure.
    pub fn stacks(&self) -> Vec<&'a Stack> {
        let stacks = self.chosen_stacks.iter();
        stacks.filter(|stack| self.values.keys().any(|(it, _)| it == stack)).collect()
    }

    /// The cases that have any figure.
    pub fn cases(&self) -> Vec<&'a str> {
        let measured = self.trials().filter(|it| it.outcome.measurement().is_some());
        measured.map(|it| it.job.case.as_str()).unique().collect()
    }

    /// The names of a case's figures, with each curve's points in order.
    pub fn figures(&self, case: &str) -> Vec<&'a str> {
        let of_case = self.values.iter().filter(|((_, it), _)| *it == case);
        let names = of_case.flat_map(|(_, it)| it.keys().copied()).unique();
        names.sorted_by_key(|name| split_point(name)).collect()
    }

    /// The error is a sentence for the report.
    pub fn rounds(&self, stack: &Stack, case: &str, figure: &str) -> Result<Rounds> {
        let figures = self.values.iter().find(|(key, _)| **key == (stack, case));
        let values = figures.and_then(|(_, it)| it.get(figure)).cloned().unwrap_or_default();
        let rounds = Rounds::new(stack, values);
        rounds
            .with_context(|| format!("The stack {stack} has no result for “{figure}” in “{case}”."))
    }

    pub fn spread(&self, stack: &Stack, case: &str, figure: &str) -> Option<Spread> {
        self.rounds(stack, case, figure).ok().map(|it| it.spread)
    }

    pub fn median(&self, stack: &Stack, case: &str, figure: &str) -> Option<f64> {
        self.spread(stack, case, figure).map(|it| it.median)
    }

    /// The mean over `cases` in each round, if the stack has them all.
    pub fn mean(&self, stack: &Stack, cases: &[impl ToString], figure: &str) -> Result<Rounds> {
        let each = cases.iter().map(|case| self.rounds(stack, &case.to_string(), figure));
        Rounds::mean(&each.collect::<Result<Vec<_>>>()?).context("The run lacks the cases for it.")
    }

    /// Each point of a curve, in order.
    pub fn points(&self, stack: &Stack, case: &str, name: &str) -> Vec<(u32, Rounds)> {
        let point = |figure| match split_point(figure) {
            (curve, Some(x)) if curve == name => Some((x, self.rounds(stack, case, figure).ok()?)),
            _ => None,
        };
        self.figures(case).into_iter().filter_map(point).collect()
    }

    /// Every stack that has the figure, the lowest first.
    pub fn ranking(&self, case: &str, figure: &str) -> Vec<Rounds> {
        let all = self.stacks().into_iter().filter_map(|it| self.rounds(it, case, figure).ok());
        all.sorted_by(|left, right| left.spread.median.total_cmp(&right.spread.median)).collect()
    }

    /// The medians of a curve's points.
    pub fn curve(&self, stack: &Stack, case: &str, name: &str) -> Vec<(f64, f64)> {
        let points = self.points(stack, case, name).into_iter();
        points.map(|(x, rounds)| (x.into(), rounds.spread.median)).collect()
    }

    /// The real Firecracker, unless only its look-alike has run.
    pub fn firecracker(&self) -> &'static Stack {
        let has_run = |stack| self.stacks().contains(&stack);
        if has_run(&Stack::FirecrackerLike) && !has_run(&Stack::Firecracker) {
            &Stack::FirecrackerLike
        } else {
            &Stack::Firecracker
        }
    }

    /// The real Kata where it has run, or else its look-alike.
    pub fn kata(&self) -> &'a Stack {
        let is_kata = |it: &&Stack| matches!(it, Stack::Containerd(name) if name.contains("kata"));
        self.stacks().into_iter().find(is_kata).unwrap_or(&Stack::KataLike)
    }
}

/// The name of a figure's curve, and its place there.
pub fn split_point(figure: &str) -> (&str, Option<u32>) {
    figure.rsplit_once(" @ ").map_or((figure, None), |(name, x)| (name, x.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::sample;

    #[test]
    fn rounds_give_a_spread_and_points_a_curve() {
        let results = sample();
        let summary = Summary::new(&results, "file-io", &results.settings.stacks);
        assert_eq!(
            summary.spread(&Stack::FirecrackerLike, "write 4 KiB", "IOPS"),
            Some(Spread { median: 6144.0, half_iqr: 1024.0, low: 4096.0, high: 8192.0, count: 2 })
        );
        assert_eq!(summary.spread(&Stack::Host, "write 4 KiB", "IOPS"), None);
        assert_eq!(
            Summary::new(&results, "mmap", &results.settings.stacks).curve(
                &Stack::Blk,
                "growth",
                "mmap private, ns"
            ),
            [(5000.0, 500.0), (10000.0, 1000.0), (100_000.0, 9000.0)]
        );
    }
}
