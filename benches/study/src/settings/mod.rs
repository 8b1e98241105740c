//! What a run measures, as `results.json` keeps it.

pub mod file_io;

use std::net::Ipv4Addr;
use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use strum_macros::Display;

use crate::stack::Stack;

/// If so many rounds all agree, chance is an unlikely cause.
pub const MIN_ROUNDS: u32 = 5;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize, ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Size {
    /// Only shows that it runs
    Tiny,
    /// Minutes
    Quick,
    /// The paper's, which takes hours
    #[default]
    Full,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub studies: Vec<String>,
    pub size: Size,
    /// Empty for each study's own.
    pub stacks: Vec<Stack>,
    /// Empty for all.
    pub cases: Vec<String>,
    pub rounds: Option<u32>,
    pub instruction_clock: bool,
    pub no_sandbox: bool,
    /// How many sandboxes start at once. Empty for the size's own.
    pub crowds: Vec<u16>,
    pub kernel: Option<PathBuf>,
    pub devices: Vec<String>,
    pub device_host: Option<Ipv4Addr>,
    pub scores: Option<PathBuf>,
    pub firecracker: Option<PathBuf>,
    pub cloud_hypervisor: Option<PathBuf>,
    pub qemu: Option<PathBuf>,
    pub file_io: file_io::Settings,
}

impl Size {
    /// Picks the value for this size.
    pub fn of<T>(self, tiny: T, quick: T, full: T) -> T {
        match self {
            Self::Tiny => tiny,
            Self::Quick => quick,
            Self::Full => full,
        }
    }
}

impl Settings {
    /// The settings with none of the user's choices.
    pub fn new(studies: Vec<String>, size: Size) -> Self {
        let small = file_io::Settings::small;
        let file_io =
            size.of(small(4), small(file_io::MIN_JUDGED_MIB), file_io::Settings::default());
        Self { studies, size, file_io, ..Self::default() }
    }

    pub fn has(&self, study: &str) -> bool {
        self.studies.iter().any(|it| it == study)
    }

    /// The user's choice, or else at the full size the paper's, and enough for a verdict.
    pub fn rounds_or(&self, of_the_paper: u32) -> u32 {
        self.rounds.unwrap_or(self.size.of(1, 1, of_the_paper.max(MIN_ROUNDS)))
    }
}
