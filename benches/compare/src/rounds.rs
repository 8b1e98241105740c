//! The order of the trials.

use std::io::{self, IsTerminal};

use anyhow::Result;

use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::options::Options;
use crate::probe::stolen_during;
use crate::results::{Results, Row};
use crate::suite::Experiment;

/// Every experiment has this column.
pub const STOLEN: Metric = Metric::cost("Stolen %");

/// A trial that loses no more than this is not repeated.
const CALM_PERCENT: f64 = 3.0;

/// Gives each contender one trial a round, so that a slow spell of the host hits all alike.
pub fn measure<'a>(
    experiment: &dyn Experiment,
    bench: &Bench,
    contenders: &'a [Contender],
    options: &Options,
) -> Result<Results<'a>> {
    let takes_part = |contender: &&Contender| {
        contender.field() == experiment.field() && experiment.admits(contender)
    };
    let mut rows: Vec<_> = contenders.iter().filter(takes_part).map(Row::new).collect();
    let (count, rounds) = (rows.len(), options.rounds * experiment.trials_per_round());
    for (round, seed) in (0..rounds).zip(1..) {
        show_progress(&format!("{}: {} of {rounds}", experiment.name(), round + 1));
        bench.image.sync()?;
        // Nobody always goes first.
        for turn in 0..count {
            let row = &mut rows[(round + turn) % count];
            if row.failure.is_none() {
                let trial = || {
                    bench.image.wait_until_unlocked()?;
                    stolen_during(|| experiment.trial(bench, row.contender, seed))
                };
                row.record(calmest(options.attempts, trial));
            }
        }
    }
    show_progress("");
    Ok(Results { rows })
}

/// Chooses by stolen time alone, and never by the result.
fn calmest(
    attempts: usize,
    mut trial: impl FnMut() -> Result<(Readings, f64)>,
) -> Result<Readings> {
    let (mut readings, mut stolen) = trial()?;
    for _ in 1..attempts {
        if stolen > CALM_PERCENT
            && let (again, less) = trial()?
            && less < stolen
        {
            (readings, stolen) = (again, less);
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
    fn attempts_end_with_a_calm_one_or_keep_the_calmest() {
        const TIME: Metric = Metric::cost("time");
        let kept = |attempts| {
            let mut trials = [(5.0, 20.0), (1.0, 40.0), (7.0, 2.0), (3.0, 0.0)].into_iter();
            let mut next = || trials.next().map(|(time, stolen)| (vec![(TIME, time)], stolen));
            calmest(attempts, || Ok(next().unwrap())).unwrap()
        };
        assert_eq!(kept(2), [(TIME, 5.0), (STOLEN, 20.0)]);
        assert_eq!(kept(4), [(TIME, 7.0), (STOLEN, 2.0)]);
    }
}
