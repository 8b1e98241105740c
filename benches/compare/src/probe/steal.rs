//! The time that a hypervisor below this host gives to others. It can swamp any result.

use std::fs;

use anyhow::{Context, Result};

/// The share of all CPUs' time that was stolen while `work` ran, in percent.
pub fn stolen_during<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let read = || Ticks::parse(&fs::read_to_string("/proc/stat")?).context("odd /proc/stat");
    let (before, outcome, after) = (read()?, work()?, read()?);
    let all = after.all.saturating_sub(before.all).max(1);
    Ok((outcome, 100.0 * (after.stolen - before.stolen) as f64 / all as f64))
}

#[derive(Debug, PartialEq, Eq)]
struct Ticks {
    stolen: u64,
    all: u64,
}

impl Ticks {
    fn parse(stat: &str) -> Option<Self> {
        // Stolen time is the eighth field. Those after it repeat part of the first two.
        let fields = stat.split_whitespace().skip(1).take(8).map(|field| field.parse().ok());
        let ticks: Vec<u64> = fields.collect::<Option<_>>()?;
        Some(Self { stolen: *ticks.get(7)?, all: ticks.iter().sum() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_in_guests_is_not_counted_twice() {
        let ticks = Ticks::parse("cpu  50 0 10 30 0 0 0 10 40 0\ncpu0 1 2 3");
        assert_eq!(ticks, Some(Ticks { stolen: 10, all: 100 }));
    }
}
