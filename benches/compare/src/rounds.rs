//! The trials of one experiment, or of several that share a boot.

use std::io::{self, IsTerminal};

use anyhow::Result;
use turnstile_harness::host::CpuTimes;
use turnstile_harness::rounds::{Series, in_turn};

use crate::bench::Bench;
use crate::contender::Contender;
use crate::experiment::{Experiment, Method, Trial};
use crate::metric::{Readings, Row, STOLEN};
use crate::options::Options;
use crate::session;

/// A trial that loses no more than this is not repeated.
const MAX_STOLEN_PERCENT: f64 = 3.0;

/// Returns the rows of each experiment of `batch`.
pub fn measure<'a>(
    batch: &[Experiment],
    bench: &Bench,
    contenders: &'a [Contender],
    options: &Options,
) -> Result<Vec<Vec<Row<'a>>>> {
    let experiments_of =
        |contender| -> Vec<_> { batch.iter().filter(|it| it.includes(contender)).collect() };
    let participants = contenders.iter().filter(|&it| !experiments_of(it).is_empty());
    let mut all_series: Vec<_> = participants.map(Series::new).collect();
    let rounds = options.rounds * batch[0].trials_per_round;
    for (round, seed) in (0..rounds).zip(1..) {
        show_progress(&format!("{}: {} of {rounds}", batch[0].name, round + 1));
        bench.image.sync()?;
        let attempt = |contender| {
            bench.image.wait_until_unlocked()?;
            let trial = Trial { bench, contender, seed };
            let before = CpuTimes::now()?;
            let readings = match &batch[0].method {
                Method::Alone(measure) => vec![measure(trial)?],
                Method::InLinux(_) => session::run(trial, &experiments_of(contender))?,
            };
            Ok((readings, CpuTimes::now()?.stolen_percent_since(&before)))
        };
        for series in in_turn(round, &mut all_series) {
            series.measure(|&contender| least_stolen(options.attempts, || attempt(contender)));
        }
    }
    show_progress("");

    let row = |experiment: &Experiment, series: &Series<&'a Contender, Vec<Readings>>| {
        let own = experiments_of(series.contender);
        let index = own.iter().position(|it| it.name == experiment.name)?;
        let trials = series.trials.iter().map(|trial| trial[index].clone()).collect();
        Some(Row { contender: series.contender, trials, failure: series.failure.clone() })
    };
    let rows = |experiment| all_series.iter().filter_map(|it| row(experiment, it)).collect();
    Ok(batch.iter().map(rows).collect())
}

/// Chooses among attempts by their stolen time alone, and never by the result.
fn least_stolen(
    attempts: usize,
    mut attempt: impl FnMut() -> Result<(Vec<Readings>, f64)>,
) -> Result<Vec<Readings>> {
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
    for of_one in &mut readings {
        of_one.push((STOLEN, stolen));
    }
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
    use crate::metric::Metric;

    #[test]
    fn attempts_end_with_an_undisturbed_one_or_keep_the_least_stolen() {
        const TIME: Metric = Metric::cost("time");
        let kept = |attempts| {
            let mut trials = [(5.0, 20.0), (1.0, 40.0), (7.0, 2.0), (3.0, 0.0)].into_iter();
            let mut next =
                || trials.next().map(|(time, stolen)| (vec![vec![(TIME, time)]], stolen));
            least_stolen(attempts, || Ok(next().unwrap())).unwrap().concat()
        };
        assert_eq!(kept(2), [(TIME, 5.0), (STOLEN, 20.0)]);
        assert_eq!(kept(4), [(TIME, 7.0), (STOLEN, 2.0)]);
    }
}
