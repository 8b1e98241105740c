//! Interleaved rounds: each contender has one trial a round, so a slow spell of the host hits all.

use anyhow::Result;
use serde::Serialize;

use crate::stats::Spread;

/// The order of `contenders` in `round`, counted from 0. Each round starts with another.
pub fn in_turn<T>(round: usize, contenders: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut order: Vec<_> = contenders.into_iter().collect();
    let first = round.checked_rem(order.len()).unwrap_or(0);
    order.rotate_left(first);
    order
}

/// One contender's trials, a round each.
#[derive(Serialize)]
pub struct Series<C, T> {
    #[serde(flatten)]
    pub contender: C,
    pub trials: Vec<T>,
    /// Why a trial failed. The contender's other trials then count for nothing.
    pub failure: Option<String>,
}

impl<C, T> Series<C, T> {
    pub fn new(contender: C) -> Self {
        Self { contender, trials: Vec::new(), failure: None }
    }

    /// Runs one more trial, unless an earlier one has failed.
    pub fn measure(&mut self, trial: impl FnOnce(&C) -> Result<T>) {
        if self.failure.is_some() {
            return;
        }
        match trial(&self.contender) {
            Ok(outcome) => self.trials.push(outcome),
            Err(error) => self.failure = Some(format!("{error:#}")),
        }
    }

    /// The trials that count.
    pub fn valid_trials(&self) -> &[T] {
        if self.failure.is_some() { &[] } else { &self.trials }
    }

    /// The spread of one figure, over the trials that have it.
    pub fn spread(&self, figure: impl Fn(&T) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.valid_trials().iter().filter_map(figure))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_round_starts_with_another() {
        let order = |round| String::from_iter(in_turn(round, "abc".chars()));
        assert_eq!([0, 1, 2, 3].map(order), ["abc", "bca", "cab", "abc"]);
        assert!(in_turn(1, "".chars()).is_empty());
    }

    #[test]
    fn a_failure_voids_earlier_trials_and_ends_the_series() {
        let mut series = Series::new(());
        series.measure(|()| Ok(1.0));
        assert_eq!(series.spread(|it| Some(*it)).unwrap().median, 1.0);
        series.measure(|()| Err(anyhow::anyhow!("wrong data")));
        series.measure(|()| unreachable!());
        assert_eq!(series.spread(|it| Some(*it)), None);
        assert_eq!(series.failure.as_deref(), Some("wrong data"));
    }
}
