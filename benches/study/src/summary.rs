//! One study's figures, and their spread over the rounds.

use std::collections::BTreeMap;

use itertools::Itertools;
use turnstile_harness::stats::{Spread, mean};

use crate::results::{Record, Results};
use crate::settings::Settings;
use crate::stack::Stack;

pub struct Summary<'a> {
    pub results: &'a Results,
    pub study: &'static str,
    chosen_stacks: &'a [Stack],
    /// The rounds' values, by stack, case and figure.
    values: BTreeMap<(&'a Stack, &'a str), BTreeMap<&'a str, Vec<f64>>>,
}

impl<'a> Summary<'a> {
    pub fn new(results: &'a Results, study: &'static str, chosen_stacks: &'a [Stack]) -> Self {
        let mut summary = Self { results, study, chosen_stacks, values: BTreeMap::new() };
        for Record { job, outcome } in summary.trials() {
            for (name, value) in outcome.measurement().iter().flat_map(|it| &it.figures) {
                let figures = summary.values.entry((&job.stack, &job.case)).or_default();
                figures.entry(name).or_default().push(*value);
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

    /// A value for each round.
    pub fn values(&self, stack: &Stack, case: &str, figure: &str) -> &[f64] {
        let mut all = self.values.iter();
        let figures = all.find(|(key, _)| **key == (stack, case)).map(|(_, it)| it);
        figures.and_then(|it| it.get(figure)).map_or(&[], Vec::as_slice)
    }

    pub fn spread(&self, stack: &Stack, case: &str, figure: &str) -> Option<Spread> {
        Spread::of(self.values(stack, case, figure).iter().copied())
    }

    pub fn median(&self, stack: &Stack, case: &str, figure: &str) -> Option<f64> {
        self.spread(stack, case, figure).map(|it| it.median)
    }

    /// The mean of the cases' medians, if the stack has them all.
    pub fn mean(&self, stack: &Stack, cases: &[impl ToString], figure: &str) -> Option<f64> {
        let medians = cases.iter().map(|case| self.median(stack, &case.to_string(), figure));
        mean(medians.collect::<Option<Vec<_>>>()?)
    }

    /// The medians of a curve's points.
    pub fn curve(&self, stack: &Stack, case: &str, name: &str) -> Vec<(f64, f64)> {
        let point = |figure| match split_point(figure) {
            (curve, Some(x)) if curve == name => {
                Some((x.into(), self.median(stack, case, figure)?))
            }
            _ => None,
        };
        self.figures(case).into_iter().filter_map(point).collect()
    }

    /// The real Firecracker where it has run, or else its look-alike.
    pub fn firecracker(&self) -> &'static Stack {
        let has_run = self.stacks().contains(&&Stack::Firecracker);
        if has_run { &Stack::Firecracker } else { &Stack::FirecrackerLike }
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
