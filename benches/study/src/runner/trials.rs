//! Runs the trials that are due, and saves each result as it comes.

use std::cell::RefCell;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use turnstile_harness::process::{Interrupted, Limits};

use super::Runner;
use crate::experiment::Case;
use crate::probe::Probes;
use crate::progress::Progress;
use crate::results::{Job, Measurement, Outcome, Record, Results, Skip};
use crate::sandbox::{Launcher, NO_START};
use crate::trial::Trial;

/// A stack that has not started so often in one study, and never has, is not tried again.
const MAX_FAILED_STARTS: usize = 2;

impl Runner {
    /// Returns false if it was interrupted.
    pub(super) fn try_all(
        &self,
        jobs: Vec<(Job, &Case)>,
        results: &mut Results,
        launchers: &[Launcher<'_>],
        probes: &mut Probes,
        stop: BorrowedFd<'_>,
    ) -> Result<bool> {
        // The timeout is for each step of a script, and only a hang should run into it.
        let fio = self.settings.file_io.duration();
        let timeout = Duration::from_mins(self.settings.size.of(5, 15, 120)) + fio;
        let limits = Limits { timeout, stop: Some(stop) };
        if self.settings.instruction_clock {
            for launcher in launchers {
                // This brings its other files into memory. A failure shows again in its trials.
                if launcher.start_once(limits).is_err_and(|it| it.is::<Interrupted>()) {
                    return Ok(false);
                }
            }
            rustix::fs::sync();
        }
        let progress = Progress::new(jobs.len());
        for (done, (job, case)) in jobs.into_iter().enumerate() {
            if never_starts(results, &job) {
                let outcome = Outcome::Failed("it was not tried, after the failures before".into());
                results.trials.push(Record { job, outcome });
                continue;
            }
            let launcher =
                launchers.iter().find(|it| it.stack == job.stack).context("a stack is lost")?;
            progress.begin(done, &job);
            let mut trial = Trial { launcher, probes, limits, commands: RefCell::default() };
            let outcome = match (case.measure)(&mut trial) {
                Ok(measurement) => Outcome::Measured(Measurement {
                    commands: trial.commands.take(),
                    ..measurement
                }),
                Err(error) if error.is::<Interrupted>() => return Ok(false),
                Err(error) if error.is::<Skip>() => {
                    progress.say(format!("{job} is left out: {error:#}"));
                    Outcome::Skipped(format!("{error:#}"))
                }
                Err(error) => {
                    progress.say(format!("{job} failed: {error:#}"));
                    Outcome::Failed(format!("{error:#}"))
                }
            };
            results.trials.push(Record { job, outcome });
            results.save(&self.out)?;
        }
        Ok(true)
    }
}

fn never_starts(results: &Results, job: &Job) -> bool {
    let is_alike = |it: &&Record| (&it.job.study, &it.job.stack) == (&job.study, &job.stack);
    let reasons = || results.trials.iter().filter(is_alike).map(|it| it.outcome.reason());
    reasons().all(|it| it.is_some())
        && reasons().flatten().filter(|it| it.starts_with(NO_START)).count() >= MAX_FAILED_STARTS
}
