//! What a study consists of, and the order of its trials.

use anyhow::{Result, ensure};
use turnstile_harness::host;
use turnstile_harness::program::Program;
use turnstile_harness::rounds::in_turn;

use crate::chart::Chart;
use crate::claim::{Claim, Judgement};
use crate::results::{Job, Measurement, Results};
use crate::root::Root;
use crate::settings::{Settings, Size};
use crate::stack::Stack::{self, *};
use crate::summary::Summary;
use crate::trial::Trial;

pub const COMMON_PROGRAMS: [Program; 2] = [Program::BUSYBOX, Program::MKE2FS];

/// The default stacks of a study that a device can take part in.
pub const WITH_VFIO: &[Stack] =
    &[Host, Runc, Gvisor, Turnstile, FirecrackerLike, Vfio, Firecracker, CloudHypervisor, Qemu];

const VAN_RIJN: &str = "van Rijn and Rellermeyer, “A Fresh Look at the Architecture and Performance \
                        of Contemporary Isolation Platforms”, Middleware 2021";

pub struct Experiment {
    pub name: &'static str,
    pub title: &'static str,
    pub paper: &'static str,
    pub method: &'static str,
    /// Sandboxes have these too.
    pub programs: &'static [Program],
    pub needs_root: bool,
    /// Whether the data must be on real storage, and may overwrite a device.
    pub measures_storage: bool,
    /// The most data that a trial has.
    pub data_mib: fn(&Settings) -> u64,
    /// Why the settings are too small for a verdict, if they are.
    pub too_small: fn(&Settings) -> Option<String>,
    /// The stacks to run unless the user names others.
    pub stacks: &'static [Stack],
    pub make_inputs: fn(&Root, Size) -> Result<()>,
    pub cases: fn(&Settings) -> Vec<Case>,
    /// The sentences that the report opens with.
    pub findings: fn(&Summary<'_>) -> Vec<String>,
    pub charts: fn(&Summary<'_>) -> Vec<Chart>,
    pub claims: &'static [Claim],
}

/// What is measured on each stack, in a trial for each round.
pub struct Case {
    pub name: String,
    rounds: u32,
    fits: fn(&Stack) -> bool,
    pub measure: Box<Measure>,
}

type Measure = dyn Fn(&mut Trial<'_>) -> Result<Measurement>;

impl Experiment {
    /// What an experiment need not repeat.
    pub const DEFAULT: Self = Self {
        name: "",
        title: "",
        paper: VAN_RIJN,
        method: "",
        programs: &[],
        needs_root: false,
        measures_storage: false,
        data_mib: |_| 0,
        too_small: |_| None,
        stacks: &[
            Host,
            Runc,
            Gvisor,
            Turnstile,
            FirecrackerLike,
            Firecracker,
            CloudHypervisor,
            Qemu,
        ],
        make_inputs: |_, _| Ok(()),
        cases: |_| Vec::new(),
        findings: |_| Vec::new(),
        charts: |run| run.cases().into_iter().map(|case| Chart::of_case(run, case)).collect(),
        claims: &[],
    };

    pub fn all_programs(&self) -> impl Iterator<Item = Program> {
        COMMON_PROGRAMS.into_iter().chain(self.programs.iter().copied())
    }

    pub fn find_programs(&self) -> Result<()> {
        self.all_programs().try_for_each(|it| it.path().map(drop))
    }

    pub fn check_user(&self) -> Result<()> {
        ensure!(!self.needs_root || host::is_root(), "it needs root");
        Ok(())
    }

    pub fn chosen_stacks<'a>(&self, settings: &'a Settings) -> &'a [Stack] {
        if settings.stacks.is_empty() { self.stacks } else { &settings.stacks }
    }

    pub fn chosen_cases(&self, settings: &Settings) -> Vec<Case> {
        let mut cases = (self.cases)(settings);
        let is_named = |case: &Case| settings.cases.iter().any(|text| case.name.contains(text));
        cases.retain(|case| settings.cases.is_empty() || is_named(case));
        cases
    }

    /// The trials of `cases` on the chosen stacks that are available. The stacks of one case run
    /// next to each other.
    pub fn jobs<'a>(&self, cases: &'a [Case], results: &Results) -> Vec<(Job, &'a Case)> {
        let mut stacks = self.chosen_stacks(&results.settings).to_vec();
        stacks.retain(|stack| !results.unavailable.contains_key(&stack.to_string()));
        let mut jobs = Vec::new();
        for round in 1..=cases.iter().map(|it| it.rounds).max().unwrap_or(0) {
            for case in cases.iter().filter(|it| round <= it.rounds) {
                for stack in
                    in_turn(round as usize - 1, stacks.clone()).into_iter().filter(case.fits)
                {
                    jobs.push((
                        Job { study: self.name.into(), stack, case: case.name.clone(), round },
                        case,
                    ));
                }
            }
        }
        jobs
    }

    pub fn judge(&self, claim: &Claim, summary: &Summary<'_>) -> Judgement {
        claim.judge(summary, (self.too_small)(summary.settings()))
    }

    pub fn summary<'a>(&self, results: &'a Results) -> Summary<'a> {
        Summary::new(results, self.name, self.chosen_stacks(&results.settings))
    }
}

impl Case {
    pub fn new(
        name: impl ToString,
        rounds: u32,
        measure: impl Fn(&mut Trial<'_>) -> Result<Measurement> + 'static,
    ) -> Self {
        Self { name: name.to_string(), rounds, fits: |_| true, measure: Box::new(measure) }
    }

    pub fn only(self, fits: fn(&Stack) -> bool) -> Self {
        Self { fits, ..self }
    }
}

/// van Rijn's guests have 16. The host keeps as many for itself and for the clients.
pub fn many_cpus() -> usize {
    (host::cpus() / 2).clamp(1, 16)
}
