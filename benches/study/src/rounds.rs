//! One figure's value in each round, from which every sentence of a report is made.

use std::collections::BTreeMap;
use std::fmt;

use turnstile_harness::stats::Spread;

use crate::stack::Stack;

/// It is written as its label, its median and its range.
#[derive(Clone)]
pub struct Rounds {
    pub stack: Stack,
    label: String,
    /// By round. There is at least one.
    values: BTreeMap<u32, f64>,
    pub spread: Spread,
}

impl Rounds {
    /// The label is the stack's name. Returns `None` if there is no value.
    pub fn new(stack: &Stack, values: BTreeMap<u32, f64>) -> Option<Self> {
        let spread = Spread::of(values.values().copied())?;
        Some(Self { stack: stack.clone(), label: stack.to_string(), values, spread })
    }

    pub fn labelled(self, label: impl ToString) -> Self {
        Self { label: label.to_string(), ..self }
    }

    /// Adds `detail` to the label.
    pub fn with(self, detail: impl fmt::Display) -> Self {
        let label = format!("{} {detail}", self.label);
        self.labelled(label)
    }

    pub fn values(&self) -> &BTreeMap<u32, f64> {
        &self.values
    }

    /// The value of both in each round that both have.
    pub fn pairs<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u32, f64, f64)> {
        self.values
            .iter()
            .filter_map(|(round, own)| Some((*round, *own, *other.values.get(round)?)))
    }

    /// Works out a new figure round by round, and keeps the label.
    pub fn combine(&self, other: &Self, make: impl Fn(f64, f64) -> f64) -> Option<Self> {
        let values = self.pairs(other).map(|(round, own, other)| (round, make(own, other)));
        Some(Self::new(&self.stack, values.collect())?.labelled(&self.label))
    }

    /// The mean of several figures, round by round.
    pub fn mean(all: &[Self]) -> Option<Self> {
        let (first, rest) = all.split_first()?;
        let mut sum = first.clone();
        for next in rest {
            sum = sum.combine(next, |sum, next| sum + next)?;
        }
        sum.combine(first, |sum, _| sum / all.len() as f64)
    }

    pub fn higher(self, other: Self) -> Self {
        if other.spread.median > self.spread.median { other } else { self }
    }

    pub fn lower(self, other: Self) -> Self {
        if other.spread.median < self.spread.median { other } else { self }
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.label, self.spread.with_range())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_takes_only_the_rounds_that_all_figures_have() {
        let first = Rounds::new(&Stack::Blk, [(1, 10.0), (2, 20.0), (3, 900.0)].into()).unwrap();
        let second = Rounds::new(&Stack::Blk, [(1, 30.0), (2, 40.0)].into()).unwrap();
        let mean = Rounds::mean(&[first, second]).unwrap();
        assert_eq!(mean.to_string(), "blk: 25.0 (20.0 to 30.0)");
    }
}
