//! One run of the studies, from the checks of its settings to its report.

mod emulated;
mod inventory;
mod trials;

use std::env;
use std::fmt::Display;
use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use rustix::process::Resource;
use turnstile_emulator::{has_instruction_clock, is_emulated_host};
use turnstile_harness::host::raise_limit;

use crate::host::Host;
use crate::options::Run;
use crate::probe::Probes;
use crate::progress::say;
use crate::results::{self, Outcome, Results};
use crate::root::Root;
use crate::settings::Settings;
use crate::work_dir::{ROOT_VARIABLE, WorkDir};
use crate::{checks, experiments, instruction_clock, report, resume};

/// More than all the studies put into the root.
const ROOT_MIB: u64 = 768;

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
    /// The run can be resumed.
    Interrupted,
}

impl Runner {
    /// Fails if the flags are wrong.
    pub fn new(options: &Run) -> Result<Self> {
        let mut settings = options.settings()?;
        settings.instruction_clock |= has_instruction_clock();
        ensure!(
            !is_emulated_host() || settings.instruction_clock == has_instruction_clock(),
            "--instruction-clock: this emulated host was started without it"
        );
        checks::build(options.allow_debug_build)?;
        let named =
            options.out.clone().unwrap_or(format!("study-{}", options.studies.join("-")).into());
        let out = fs::create_dir_all(&named).and_then(|()| named.canonicalize());
        let out = out.with_context(|| format!("--out {}", named.display()))?;
        let runner = Self { settings, out, work_dir: options.work_dir.clone() };
        match runner.earlier()? {
            Some(earlier) => resume::check_settings(&earlier.settings, &runner.settings)
                .map_err(|how| runner.mismatch(how))?,
            None => {
                for file in report::FILES.map(|name| runner.out.join(name)) {
                    ensure!(!file.exists(), "--out: {} is not a study's", file.display());
                }
            }
        }
        ensure!(
            !runner.needs_emulation()
                || runner.settings.devices.is_empty() && runner.work_dir.is_none(),
            "{}, and the emulated host has no use for a real --device or --work-dir",
            runner.why_emulated()
        );
        if !runner.needs_emulation() && !runner.settings.no_sandbox {
            checks::sandbox()?;
        }
        Ok(runner)
    }

    /// Whether the guests boot the kernel that `turnstile kernel` caches.
    pub fn needs_cached_kernel(&self) -> bool {
        self.settings.kernel.is_none()
    }

    /// Writes the table and the report of the trials so far.
    pub fn report(&self) -> Result<()> {
        match self.earlier()? {
            Some(results) => report::write(&results, &self.out),
            None => Ok(()),
        }
    }

    /// Gives up in good order once `stop` is readable.
    pub fn run(&self, stop: BorrowedFd<'_>) -> Result<Ending> {
        let _lock = self.lock()?;
        // A crowd takes several descriptors for each sandbox.
        raise_limit(Resource::Nofile)?;
        let mut results = Results::new(Host::describe()?, self.settings.clone());
        results.warnings = checks::warnings(&results.host)?;
        let work_dir = self.prepare_storage()?;
        inventory::note_versions(&work_dir, &mut results)?;
        let mut probes = Probes::find(&mut results);
        let Some(launchers) = inventory::find_stacks(&work_dir, &mut results, stop) else {
            return Ok(Ending::Interrupted);
        };
        let mut studies = Vec::new();
        for experiment in experiments::chosen(&self.settings) {
            match experiment.find_programs().and_then(|()| experiment.check_user()) {
                Ok(()) => studies.push((experiment, experiment.chosen_cases(&self.settings))),
                Err(error) => results.note_unavailable(experiment.name, &error),
            }
        }
        if let Some(earlier) = self.earlier()? {
            resume::take_over(earlier, &mut results).map_err(|how| self.mismatch(how))?;
            say(format!("resuming, with {} trials done", results.trials.len()));
        }
        say(results.host.sentence());
        for warning in &results.warnings {
            say(warning);
        }
        for (name, why) in &results.unavailable {
            say(format!("without {name}: {why}"));
        }
        if studies.iter().any(|(it, _)| it.measures_storage) {
            let dir = work_dir.dir().display();
            say(format!(
                "before each trial, the data in {dir} is dropped from the host's page cache"
            ));
        }

        let mut jobs: Vec<_> =
            studies.iter().flat_map(|(it, cases)| it.jobs(cases, &results)).collect();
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

    /// Makes the work directory on the host that measures.
    fn prepare_storage(&self) -> Result<WorkDir<'_>> {
        if !self.settings.instruction_clock {
            let work_dir = self.open_work_dir(self.work_dir.as_deref())?;
            checks::room(work_dir.dir(), experiments::data_mib(&self.settings))?;
            return Ok(work_dir);
        }
        let storage = instruction_clock::mount_storage(self.storage_mib())?;
        let mut work_dir = self.open_work_dir(Some(&storage))?;
        work_dir.take_root()?;
        instruction_clock::copy_up(&work_dir.kernel)?;
        Ok(work_dir)
    }

    /// Room for the root as a tree and as an image, and for the data.
    fn storage_mib(&self) -> u64 {
        2 * ROOT_MIB + experiments::data_mib(&self.settings)
    }

    fn open_work_dir(&self, parent: Option<&Path>) -> Result<WorkDir<'_>> {
        let needs_storage = experiments::chosen(&self.settings).any(|it| it.measures_storage);
        let work_dir = WorkDir::open(&self.settings, &self.out, parent, needs_storage)?;
        if env::var_os(ROOT_VARIABLE).is_none() {
            make_root(&work_dir).context("cannot make the sandboxes' root")?;
        }
        Ok(work_dir)
    }

    fn earlier(&self) -> Result<Option<Results>> {
        if self.out.join(results::FILE).exists() {
            Ok(Some(Results::load(&self.out)?))
        } else {
            Ok(None)
        }
    }

    fn mismatch(&self, how: impl Display) -> anyhow::Error {
        anyhow!("--out {} holds a study {how}; name another directory", self.out.display())
    }

    fn lock(&self) -> Result<File> {
        let dir = File::open(&self.out)?;
        let is_taken = matches!(dir.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, self.mismatch("that is running"));
        Ok(dir)
    }
}

fn make_root(work_dir: &WorkDir<'_>) -> Result<()> {
    let possible = experiments::chosen(work_dir.settings).filter(|it| it.find_programs().is_ok());
    let programs: Vec<_> = possible.clone().flat_map(|it| it.programs).copied().unique().collect();
    let root = Root::gather(work_dir.dir().into(), &programs)?;
    for experiment in possible {
        (experiment.make_inputs)(&root, work_dir.settings.size)?;
    }
    root.pack(ROOT_MIB)
}
