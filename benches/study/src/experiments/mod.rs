//! The studies. To add one, write a module with an [`Experiment`], and name it in [`ALL`].

mod apps;
mod attack_surface;
mod claim;
mod cpu;
mod disk;
pub mod file_io;
mod fio;
mod memory;
pub mod mmap;
mod network;
mod scores;
pub mod startup;

use anyhow::{Result, ensure};
pub use claim::Claim;
pub use scores::Scores;

use crate::program::Program;
use crate::report::Chart;
use crate::results::Measurement;
use crate::root::Root;
use crate::settings::{Settings, Size};
use crate::stack::Stack;
use crate::summary::Summary;
use crate::trial::Trial;

pub const ALL: [&Experiment; 9] = [
    &file_io::EXPERIMENT,
    &mmap::EXPERIMENT,
    &startup::EXPERIMENT,
    &cpu::EXPERIMENT,
    &memory::EXPERIMENT,
    &disk::EXPERIMENT,
    &network::EXPERIMENT,
    &apps::EXPERIMENT,
    &attack_surface::EXPERIMENT,
];

pub const COMMON_PROGRAMS: [Program; 2] = [Program::BUSYBOX, Program::MKE2FS];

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
    /// Whether its data must be on real storage, and may overwrite a device.
    pub measures_storage: bool,
    /// Unless the user names others.
    pub stacks: &'static [Stack],
    pub make_inputs: fn(&Root, Size) -> Result<()>,
    pub cases: fn(&Settings) -> Vec<Case>,
    /// The sentences that its report opens with.
    pub findings: fn(&Summary<'_>) -> Vec<String>,
    pub charts: fn(&Summary<'_>) -> Vec<Chart>,
    pub claims: &'static [Claim],
}

/// What is measured on each stack, in a trial for each round.
pub struct Case {
    pub name: String,
    pub rounds: u32,
    pub fits: fn(&Stack) -> bool,
    pub measure: Box<Measure>,
}

type Measure = dyn Fn(&mut Trial<'_>) -> Result<Measurement>;

impl Experiment {
    /// What an experiment need not repeat.
    const USUAL: Self = Self {
        name: "",
        title: "",
        paper: VAN_RIJN,
        method: "",
        programs: &[],
        needs_root: false,
        measures_storage: false,
        stacks: &[
            Stack::Host,
            Stack::Runc,
            Stack::Gvisor,
            Stack::Turnstile,
            Stack::FirecrackerLike,
            Stack::Firecracker,
            Stack::CloudHypervisor,
            Stack::Qemu,
        ],
        make_inputs: |_, _| Ok(()),
        cases: |_| Vec::new(),
        findings: |_| Vec::new(),
        charts: |summary| {
            summary.cases().into_iter().map(|it| Chart::of_case(summary, it)).collect()
        },
        claims: &[],
    };

    pub fn all_programs(&self) -> impl Iterator<Item = Program> {
        COMMON_PROGRAMS.into_iter().chain(self.programs.iter().copied())
    }

    pub fn find_programs(&self) -> Result<()> {
        self.all_programs().try_for_each(|it| it.path().map(drop))
    }

    pub fn check_user(&self) -> Result<()> {
        ensure!(!self.needs_root || rustix::process::geteuid().is_root(), "it needs root");
        Ok(())
    }
}

impl Case {
    fn new(
        name: impl Into<String>,
        rounds: u32,
        measure: impl Fn(&mut Trial<'_>) -> Result<Measurement> + 'static,
    ) -> Self {
        Self { name: name.into(), rounds, fits: |_| true, measure: Box::new(measure) }
    }

    fn only(self, fits: fn(&Stack) -> bool) -> Self {
        Self { fits, ..self }
    }
}

/// van Rijn's guests have 16. The host keeps as many for itself and for the clients.
fn many_cpus() -> usize {
    (crate::host::cpus() / 2).clamp(1, 16)
}
