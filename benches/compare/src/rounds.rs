//! The trials of one experiment.

use std::io::{self, IsTerminal};

use anyhow::Result;
use turnstile_harness::host::CpuTimes;
use turnstile_harness::rounds::in_turn;

use crate::bench::Bench;
use crate::contender::Contender;
use crate::experiment::{Experiment, Trial};
use crate::metric::{Metric, Readings, Row};
use crate::options::Options;

/// Every experiment has this column.
pub const STOLEN: Metric = Metric::cost("Stolen %");

/// A trial that loses no more than this is not repeated.
const MAX_STOLEN_PERCENT: f64 = 3.0;

pub fn measure<'a>(
    experiment: &Experiment,
    bench: &Bench,
    contenders: &'a [Contender],
    options: &Options,
) -> Result<Vec<Row<'a>>> {
    let takes_part = |it: &&Contender| it.group() == experiment.group && (experiment.admits)(it);
    let mut rows: Vec<_> = contenders.iter().filter(takes_part).map(Row::new).collect();
    let rounds = options.rounds * experiment.trials_per_round;
    for (round, seed) in (0..rounds).zip(1..) {
        show_progress(&format!("{}: {} of {rounds}", experiment.name, round + 1));
        bench.image.sync()?;
        let attempt = |contender| {
            bench.image.wait_until_unlocked()?;
            let before = CpuTimes::now()?;
            let readings = (experiment.trial)(Trial { bench, contender, seed })?;
            Ok((readings, CpuTimes::now()?.stolen_percent_since(&before)))
        };
        for row in in_turn(round, &mut rows) {
            row.measure(|&contender| least_stolen(options.attempts, || attempt(contender)));
        }
    }
    show_progress("");
    Ok(rows)
}

/// Chooses among attempts by their stolen time alone, and never by the result.
fn least_stolen(
    attempts: usize,
    mut attempt: impl FnMut() -> Result<(Readings, f64)>,
) -> Result<Readings> {
    let (mut readings, mut stolen) = attempt()?;
    for _ in 1..attempts {
        if stolen > MAX_STOLEN_PERCENT
            && let (again, less) = attempt()?
            && less < stolen
        {
            readings = again;
            stolen = less;
        }
    }
    readings.push((STOLEN, stolen));
    Ok(readings)
}

fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_end_with_an_undisturbed_one_or_keep_the_least_stolen() {
        const TIME: Metric = Metric::cost("time");
        let kept = |attempts| {
            let mut trials = [(5.0, 20.0), (1.0, 40.0), (7.0, 2.0), (3.0, 0.0)].into_iter();
            let mut next = || trials.next().map(|(time, stolen)| (vec![(TIME, time)], stolen));
            least_stolen(attempts, || Ok(next().unwrap())).unwrap()
        };
        assert_eq!(kept(2), [(TIME, 5.0), (STOLEN, 20.0)]);
        assert_eq!(kept(4), [(TIME, 7.0), (STOLEN, 2.0)]);
    }
}
