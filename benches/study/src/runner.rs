//! Runs the trials that are still due, and keeps each result as it comes.

use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::experiments::Case;
use crate::host::{self, Host};
use crate::plan::{self, Job};
use crate::probe::Probes;
use crate::progress::{Progress, say};
use crate::results::{self, Outcome, Record, Results};
use crate::session::Interrupted;
use crate::settings::Settings;
use crate::stack::Launcher;
use crate::trial::{NO_START, Skip, Trial};
use crate::workshop::Workshop;
use crate::{Run, report, table};

const TABLE: &str = "results.csv";
const REPORT: &str = "report.html";

/// A stack that has not started so often in one study, and never has, is not tried again.
const TRIES: usize = 2;

/// A study whose settings are known to be good.
pub struct Runner {
    settings: Settings,
    out: PathBuf,
    work_dir: Option<PathBuf>,
}

/// How a run has ended. Its report is written in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Every trial of every stack that is there has a result.
    Complete,
    /// Some have failed, or a whole study is missing.
    WithFailures,
    /// It can be resumed.
    Interrupted,
}

impl Runner {
    /// Fails if the flags are wrong.
    pub fn new(options: &Run) -> Result<Self> {
        let settings = Settings::choose(options)?;
        let named =
            options.out.clone().unwrap_or(format!("study-{}", options.studies.join("-")).into());
        let out = fs::create_dir_all(&named).and_then(|()| named.canonicalize());
        let out = out.with_context(|| format!("--out {}", named.display()))?;
        let runner = Self { settings, out, work_dir: options.work_dir.clone() };
        match runner.earlier()? {
            Some(it) => {
                ensure!(it.settings == runner.settings, runner.mismatch("with other settings"))
            }
            None => {
                for file in [TABLE, REPORT].map(|name| runner.out.join(name)) {
                    ensure!(!file.exists(), "--out: {} is not a study's", file.display());
                }
            }
        }
        ensure!(
            !runner.needs_emulation()
                || runner.settings.devices.is_empty() && runner.work_dir.is_none(),
            "this machine's KVM cannot run Linux, and the emulated host has no use for a real --device or --work-dir"
        );
        Ok(runner)
    }

    /// Whether this machine's KVM cannot run Linux.
    pub fn needs_emulation(&self) -> bool {
        host::must_emulate()
    }

    /// Runs this whole command on the emulated host, and returns its status.
    pub fn run_emulated(&self) -> Result<u8> {
        // A lock taken there would not be seen here.
        let _lock = self.lock()?;
        say("this machine's KVM cannot run Linux, so the whole study runs on the emulated host");
        host::run_emulated(&Workshop::open(&self.settings, &self.out, None)?, &self.out)
    }

    /// Writes the table and the report of the trials so far.
    pub fn report(&self) -> Result<()> {
        let Some(results) = self.earlier()? else { return Ok(()) };
        results::replace(&self.out.join(TABLE), &table::csv(&results)?)?;
        results::replace(&self.out.join(REPORT), report::html(&results)?.as_bytes())?;
        say(format!("the report is {}", self.out.join(REPORT).display()));
        Ok(())
    }

    /// Gives up in good order once `stop` is readable.
    pub fn run(&self, stop: BorrowedFd<'_>) -> Result<Ending> {
        let _lock = self.lock()?;
        // A crowd takes several for each sandbox.
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
        let mut results = Results::new(Host::describe()?, self.settings.clone());
        let workshop = Workshop::open(&self.settings, &self.out, self.work_dir.as_deref())?;
        results.versions.extend(workshop.versions());
        let mut probes = Probes::find(&mut results);
        let Some(launchers) = find_stacks(&workshop, &mut results, stop) else {
            return Ok(Ending::Interrupted);
        };
        let mut studies = Vec::new();
        for experiment in self.settings.experiments() {
            match experiment.find_programs().and_then(|()| experiment.check_user()) {
                Ok(()) => studies.push((experiment, plan::cases(experiment, &self.settings))),
                Err(error) => results.note_unavailable(experiment.name, &error),
            }
        }
        self.resume(&mut results)?;
        results.unavailable.iter().for_each(|(name, why)| say(format!("without {name}: {why}")));
        if studies.iter().any(|(it, _)| it.measures_storage) {
            let dir = workshop.dir().display();
            say(format!(
                "before each trial, the data in {dir} is dropped from the host's page cache"
            ));
        }

        let mut jobs = Vec::new();
        for (experiment, cases) in &studies {
            let mut stacks = self.settings.stacks_of(experiment).to_vec();
            stacks.retain(|stack| launchers.iter().any(|it| it.stack == *stack));
            jobs.extend(plan::jobs(experiment.name, cases, &stacks));
        }
        jobs.retain(|(job, _)| results.trials.iter().all(|trial| trial.job != *job));
        let is_whole = self.try_all(jobs, &mut results, &launchers, &mut probes, stop)?;
        results.save(&self.out)?;
        self.report()?;
        let outcomes = || results.trials.iter().map(|it| &it.outcome);
        let is_complete = studies.len() == self.settings.studies.len()
            && outcomes().any(|it| it.measurement().is_some())
            && !outcomes().any(|it| matches!(it, Outcome::Failed(_)));
        Ok(match (is_whole, is_complete) {
            (false, _) => Ending::Interrupted,
            (true, false) => Ending::WithFailures,
            (true, true) => Ending::Complete,
        })
    }

    /// Returns false if it was interrupted.
    fn try_all(
        &self,
        jobs: Vec<(Job, &Case)>,
        results: &mut Results,
        launchers: &[Launcher<'_>],
        probes: &mut Probes,
        stop: BorrowedFd<'_>,
    ) -> Result<bool> {
        let progress = Progress::new(jobs.len());
        for (done, (job, case)) in jobs.into_iter().enumerate() {
            let launcher = launchers.iter().find(|it| it.stack == job.stack);
            let Some(launcher) = launcher.filter(|_| !is_hopeless(results, &job)) else {
                let outcome = Outcome::Failed("it was not tried, after the failures before".into());
                results.trials.push(Record { job, outcome });
                continue;
            };
            progress.begin(done, &job);
            let outcome = match (case.measure)(&mut Trial { launcher, probes, stop }) {
                Ok(measurement) => Outcome::Measured(measurement),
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

    /// Takes over the trials that an earlier run has completed. The others are tried again.
    fn resume(&self, results: &mut Results) -> Result<()> {
        let Some(earlier) = self.earlier()? else { return Ok(()) };
        ensure!(earlier.host == results.host, self.mismatch("from another host"));
        for (name, version) in &earlier.versions {
            let is_same =
                results.versions.entry(name.clone()).or_insert(version.clone()) == version;
            ensure!(is_same, self.mismatch(&format!("with another {name}, {version}")));
        }
        results.trials = earlier.trials;
        results.trials.retain(|trial| trial.outcome.measurement().is_some());
        say(format!("resuming, with {} trials done", results.trials.len()));
        Ok(())
    }

    fn earlier(&self) -> Result<Option<Results>> {
        self.out.join(results::FILE).exists().then(|| Results::load(&self.out)).transpose()
    }

    fn mismatch(&self, how: &str) -> String {
        format!("--out {} holds a study {how}; name another directory", self.out.display())
    }

    fn lock(&self) -> Result<File> {
        let dir = File::open(&self.out)?;
        let is_taken = matches!(dir.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, self.mismatch("that is running"));
        Ok(dir)
    }
}

/// Returns nothing if it was interrupted.
fn find_stacks<'a>(
    workshop: &'a Workshop<'a>,
    results: &mut Results,
    stop: BorrowedFd<'_>,
) -> Option<Vec<Launcher<'a>>> {
    let mut launchers = Vec::new();
    for stack in workshop.settings.all_stacks() {
        match Launcher::find(&stack, workshop, stop) {
            Ok(launcher) => {
                results.versions.insert(stack.to_string(), launcher.version.clone());
                launchers.push(launcher);
            }
            Err(error) if error.is::<Interrupted>() => return None,
            Err(error) => results.note_unavailable(stack, &error),
        }
    }
    Some(launchers)
}

fn is_hopeless(results: &Results, job: &Job) -> bool {
    let is_alike = |it: &&Record| (&it.job.study, &it.job.stack) == (&job.study, &job.stack);
    let reasons = || results.trials.iter().filter(is_alike).map(|it| it.outcome.reason());
    reasons().all(|it| it.is_some())
        && reasons().flatten().filter(|it| it.starts_with(NO_START)).count() >= TRIES
}
