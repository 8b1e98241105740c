//! One study's figures, and their spread over the rounds.

use std::collections::BTreeMap;

use crate::experiments::Experiment;
use crate::results::{Record, Results};
use crate::settings::{Settings, without_repeats};
use crate::stack::Stack;

/// A few rounds can agree by chance, so less than this is never called a difference.
pub const SMALLEST_CHANGE: f64 = 0.05;

pub struct Summary<'a> {
    pub results: &'a Results,
    pub experiment: &'static Experiment,
    /// By stack, case and figure, in rising order.
    values: BTreeMap<(&'a Stack, &'a str), BTreeMap<&'a str, Vec<f64>>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
    pub count: usize,
}

impl<'a> Summary<'a> {
    pub fn new(results: &'a Results, experiment: &'static Experiment) -> Self {
        let mut summary = Self { results, experiment, values: BTreeMap::new() };
        for Record { job, outcome } in summary.trials() {
            for (name, value) in outcome.measurement().iter().flat_map(|it| &it.figures) {
                let figures = summary.values.entry((&job.stack, &job.case)).or_default();
                let values = figures.entry(name).or_default();
                values.insert(values.partition_point(|it| it < value), *value);
            }
        }
        summary
    }

    pub fn settings(&self) -> &'a Settings {
        &self.results.settings
    }

    pub fn trials(&self) -> impl Iterator<Item = &'a Record> + use<'a> {
        let name = self.experiment.name;
        self.results.trials.iter().filter(move |it| it.job.study == name)
    }

    /// Those with any figure.
    pub fn stacks(&self) -> Vec<&'a Stack> {
        let stacks = self.settings().stacks_of(self.experiment).iter();
        stacks.filter(|stack| self.values.keys().any(|(it, _)| it == stack)).collect()
    }

    /// Likewise.
    pub fn cases(&self) -> Vec<&'a str> {
        let measured = self.trials().filter(|it| it.outcome.measurement().is_some());
        without_repeats(measured.map(|it| it.job.case.as_str()).collect())
    }

    /// The names of its figures, with each curve's points in order.
    pub fn figures(&self, case: &str) -> Vec<&'a str> {
        let of_case = self.values.iter().filter(|((_, it), _)| *it == case);
        let mut names = without_repeats(of_case.flat_map(|(_, it)| it.keys().copied()).collect());
        names.sort_by_key(|name| split_point(name));
        names
    }

    /// One for each round, in rising order.
    pub fn values(&self, stack: &Stack, case: &str, figure: &str) -> &[f64] {
        let mut all = self.values.iter();
        let figures = all.find(|(key, _)| **key == (stack, case)).map(|(_, it)| it);
        figures.and_then(|it| it.get(figure)).map_or(&[], Vec::as_slice)
    }

    pub fn spread(&self, stack: &Stack, case: &str, figure: &str) -> Option<Spread> {
        let values = self.values(stack, case, figure);
        let (low, high, count) = (*values.first()?, *values.last()?, values.len());
        let median = values[(count - 1) / 2].midpoint(values[count / 2]);
        Some(Spread { median, low, high, count })
    }

    pub fn median(&self, stack: &Stack, case: &str, figure: &str) -> Option<f64> {
        self.spread(stack, case, figure).map(|it| it.median)
    }

    /// The medians of its points.
    pub fn curve(&self, stack: &Stack, case: &str, name: &str) -> Vec<(f64, f64)> {
        let point = |figure| {
            let (curve, x) = split_point(figure);
            Some((f64::from(x.filter(|_| curve == name)?), self.median(stack, case, figure)?))
        };
        self.figures(case).into_iter().filter_map(point).collect()
    }

    /// The real one where it has run, or else its look-alike.
    pub fn firecracker(&self) -> &'static Stack {
        let has_run = self.stacks().contains(&&Stack::Firecracker);
        if has_run { &Stack::Firecracker } else { &Stack::FirecrackerLike }
    }

    /// Likewise.
    pub fn kata(&self) -> &'a Stack {
        let is_kata = |it: &&Stack| matches!(it, Stack::Containerd(name) if name.contains("kata"));
        self.stacks().into_iter().find(is_kata).unwrap_or(&Stack::KataLike)
    }
}

impl Spread {
    /// By more than the rounds of both do.
    pub fn differs_from(self, other: Self) -> bool {
        let noise = (self.high - self.low) + (other.high - other.low);
        let least = SMALLEST_CHANGE * self.median.max(other.median);
        (self.median - other.median).abs() > noise.max(least)
    }
}

/// The name of its curve, and its place there.
pub fn split_point(figure: &str) -> (&str, Option<u32>) {
    figure.rsplit_once(" @ ").map_or((figure, None), |(name, x)| (name, x.parse().ok()))
}

/// Nothing if there are none, or if any is missing.
pub fn mean(values: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    let values: Vec<_> = values.into_iter().collect::<Option<_>>()?;
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// By nearest rank, so of fewer than 100 it is the largest.
pub fn p99(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get((values.len() * 99).div_ceil(100).checked_sub(1)?).copied()
}

/// With three digits that matter, or else whole.
pub fn figure(value: f64) -> String {
    let limits = [99.95, 9.995, 0.9995, 0.09995];
    let decimals = limits.iter().filter(|limit| value.abs() < **limit && value != 0.0).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiments::{file_io, mmap};
    use crate::results::sample;

    #[test]
    fn rounds_give_a_spread_and_points_a_curve() {
        let results = sample();
        let summary = Summary::new(&results, &file_io::EXPERIMENT);
        assert_eq!(
            summary.spread(&Stack::FirecrackerLike, "write 4 KiB", "IOPS"),
            Some(Spread { median: 6144.0, low: 4096.0, high: 8192.0, count: 2 })
        );
        assert_eq!(summary.spread(&Stack::Host, "write 4 KiB", "IOPS"), None);
        assert_eq!(
            Summary::new(&results, &mmap::EXPERIMENT).curve(
                &Stack::Blk,
                "growth",
                "mmap private, ns"
            ),
            [(5000.0, 500.0), (10000.0, 1000.0), (100_000.0, 9000.0)]
        );
        let texts = [0.0, 0.01234, 1.234, 99.96, 1234.5].map(figure);
        assert_eq!(texts, ["0", "0.0123", "1.23", "100", "1234"]);
    }
}
