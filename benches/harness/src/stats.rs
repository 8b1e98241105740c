//! The statistics of every benchmark and study, and how their figures are written.

use std::fmt;

/// A few rounds can agree by chance, so a smaller share than this is never called a difference.
pub const SMALLEST_CHANGE: f64 = 0.05;

/// What [`Spread`]'s text means, for the head of a report.
pub const LEGEND: &str = "Medians of interleaved rounds, ± half the interquartile range";

/// One figure over all the rounds. It is written as `20.0 ±5%`, as [`LEGEND`] says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub median: f64,
    /// Half the interquartile range, which one outlier does not move.
    pub half_iqr: f64,
    pub low: f64,
    pub high: f64,
    pub count: usize,
}

impl Spread {
    /// Returns `None` if there are no values.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values = sorted(values);
        let last = values.len().checked_sub(1)?;
        let quartile = |nth: usize| {
            let below = values[last * nth / 4];
            let above = values[(last * nth).div_ceil(4)];
            below + (above - below) * (last * nth % 4) as f64 / 4.0
        };
        Some(Self {
            median: quartile(2),
            half_iqr: (quartile(3) - quartile(1)) / 2.0,
            low: values[0],
            high: values[last],
            count: values.len(),
        })
    }

    /// The median, and in brackets the lowest and the highest round.
    pub fn with_range(self) -> String {
        let [median, low, high] = [self.median, self.low, self.high].map(figure);
        if self.count > 1 { format!("{median} ({low} to {high})") } else { median }
    }

    /// Whether the medians are further apart than the ranges of both together.
    pub fn differs_from(self, other: Self) -> bool {
        let noise = (self.high - self.low) + (other.high - other.low);
        let least = SMALLEST_CHANGE * self.median.max(other.median);
        (self.median - other.median).abs() > noise.max(least)
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&figure(self.median))?;
        // One round has no spread, and a percentage of next to nothing says nothing.
        if self.count > 1 && self.median.abs() >= 0.0005 {
            write!(formatter, " ±{:.0}%", 100.0 * self.half_iqr / self.median.abs())?;
        }
        Ok(())
    }
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let values: Vec<_> = values.into_iter().collect();
    if values.is_empty() { None } else { Some(values.iter().sum::<f64>() / values.len() as f64) }
}

/// The 99th percentile by nearest rank, so the largest of fewer than 100 values.
pub fn p99(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let values = sorted(values);
    values.get((values.len() * 99).div_ceil(100).checked_sub(1)?).copied()
}

pub fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values
}

/// Writes `value` with three significant digits or more, and with thousands set apart.
pub fn figure(value: f64) -> String {
    let size = value.abs();
    let limits = [99.95, 9.995, 0.9995, 0.09995];
    let decimals = limits.iter().filter(|limit| size < **limit && size != 0.0).count();
    let mut digits = format!("{size:.decimals$}");
    if decimals == 0 {
        for place in (1..digits.len()).rev().skip(2).step_by(3) {
            digits.insert(place, ',');
        }
    }
    if value < 0.0 { format!("-{digits}") } else { digits }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let of = |values: &[f64]| Spread::of(values.to_vec()).map(|it| (it.median, it.half_iqr));
        assert_eq!(of(&[3.0, 900.0, 1.0, 4.0, 2.0]), Some((3.0, 1.0)));
        assert_eq!(of(&[2.0, 6.0]), Some((4.0, 1.0)));
        assert_eq!(of(&[]), None);
    }

    #[test]
    fn a_spread_is_shown_only_where_it_says_something() {
        let text = |values: &[f64]| Spread::of(values.to_vec()).unwrap().to_string();
        assert_eq!(text(&[18.0, 22.0]), "20.0 ±5%");
        assert_eq!(text(&[-18.0, -22.0]), "-20.0 ±5%");
        assert_eq!(text(&[20.0]), "20.0");
        assert_eq!(text(&[0.0, 0.0, 7.0]), "0");
    }

    #[test]
    fn the_p99_of_few_values_is_the_largest() {
        assert_eq!(p99([2.0, 9.0, 1.0]), Some(9.0));
        assert_eq!(p99((1..=200).map(f64::from)), Some(198.0));
        assert_eq!((p99([]), mean([]), mean([1.0, 2.0])), (None, None, Some(1.5)));
    }

    #[test]
    fn figures_are_short_and_grouped() {
        let figures = [0.0, 0.01234, 1.234, 12.34, 99.96, -123.4, 1234.0, 1_234_567.0].map(figure);
        assert_eq!(figures, ["0", "0.0123", "1.23", "12.3", "100", "-123", "1,234", "1,234,567"]);
    }
}
