//! The trials of one experiment, and their medians.

use anyhow::Result;

use crate::contender::Contender;
use crate::metric::{Metric, Readings};

pub struct Results<'a> {
    pub rows: Vec<Row<'a>>,
}

pub struct Row<'a> {
    pub contender: &'a Contender,
    /// Why a trial failed. The contender's other trials then count for nothing.
    pub failure: Option<String>,
    readings: Readings,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub median: f64,
    /// Half the distance between the quartiles.
    pub spread: f64,
}

impl<'a> Row<'a> {
    pub fn new(contender: &'a Contender) -> Self {
        Self { contender, failure: None, readings: Vec::new() }
    }

    pub fn record(&mut self, trial: Result<Readings>) {
        match trial {
            Ok(readings) => self.readings.extend(readings),
            Err(error) => {
                self.readings.clear();
                self.failure = Some(format!("{error:#}"));
            }
        }
    }

    pub fn summary(&self, metric: Metric) -> Option<Summary> {
        let of_metric = self.readings.iter().filter(|reading| reading.0 == metric);
        let mut values: Vec<_> = of_metric.map(|reading| reading.1).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let quartile = |nth: usize| {
            let (below, above) = (values[last * nth / 4], values[(last * nth).div_ceil(4)]);
            below + (above - below) * (last * nth % 4) as f64 / 4.0
        };
        Some(Summary { median: quartile(2), spread: (quartile(3) - quartile(1)) / 2.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contender::Role;

    const TIME: Metric = Metric::cost("time");
    const HOST: Contender = Contender { name: "host", role: Role::Reference, program: None };

    fn row(values: &[f64]) -> Row<'static> {
        let mut row = Row::new(&HOST);
        values.iter().for_each(|&value| row.record(Ok(vec![(TIME, value)])));
        row
    }

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let summary = |values| row(values).summary(TIME);
        assert_eq!(
            summary(&[3.0, 900.0, 1.0, 4.0, 2.0]),
            Some(Summary { median: 3.0, spread: 1.0 })
        );
        assert_eq!(summary(&[2.0, 6.0]), Some(Summary { median: 4.0, spread: 1.0 }));
        assert_eq!(summary(&[]), None);
    }

    #[test]
    fn a_failure_voids_earlier_trials() {
        let mut row = row(&[1.0]);
        row.record(Err(anyhow::anyhow!("wrong data")));
        assert_eq!((row.summary(TIME), row.failure.as_deref()), (None, Some("wrong data")));
    }
}
