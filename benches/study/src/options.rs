//! The flags.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Args, Subcommand};

use crate::choices::Choices;
use crate::experiments::{ALL, overwritten_device};
use crate::settings::{Settings, Size};

/// The name for every study at once.
const EVERY: &str = "all";

/// What to do.
#[derive(Clone, Debug, Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(arg_required_else_help = true, disable_help_subcommand = true)]
pub struct Study {
    /// A subcommand, in place of a run.
    #[command(subcommand)]
    pub other: Option<Other>,

    /// The run, unless there is a subcommand.
    #[command(flatten)]
    pub run: Run,
}

/// What measures nothing.
#[derive(Clone, Debug, Subcommand)]
pub enum Other {
    /// Say what each study needs, and whether this host has it
    List,
    /// Write a run's report again, from its results
    Report {
        /// The run's directory
        dir: PathBuf,
    },
    /// Show what has changed between two runs, beyond their noise
    Compare {
        /// The earlier run's directory, or its results.json
        before: PathBuf,
        /// The later run's
        after: PathBuf,
    },
}

/// The flags of a run.
#[derive(Clone, Debug, Args)]
pub struct Run {
    /// The studies to run
    #[arg(value_name = "NAME,...", value_delimiter = ',', required = true, num_args = 1)]
    #[arg(value_parser = names())]
    pub(crate) studies: Vec<String>,

    /// Where the report goes. A study that was interrupted there is resumed [default: study-NAME]
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,

    /// Short for --size quick
    #[arg(long, conflicts_with = "size")]
    quick: bool,

    /// A TOML file whose keys are the flags from --size on. Flags outrank it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// A directory on the storage to measure [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    pub(crate) work_dir: Option<PathBuf>,

    /// Confirm that the stack vfio may destroy all that is on the first drive of --device
    #[arg(long)]
    destroy_device_contents: bool,

    /// Measure although this is a debug build. Every figure is then marked
    #[arg(long)]
    pub(crate) allow_debug_build: bool,

    #[command(flatten)]
    choices: Choices,
}

impl Run {
    pub(crate) fn settings(&self) -> Result<Settings> {
        let is_named = |name: &String| self.studies.iter().any(|it| it == name || it == EVERY);
        let studies = ALL.iter().map(|it| it.name.into()).filter(is_named).collect();
        let mut choices = self.choices.clone();
        if self.quick {
            choices.size = Some(Size::Quick);
        }
        let settings = choices.settings(studies, self.config.as_deref())?;
        if let Some(device) = overwritten_device(&settings) {
            ensure!(
                self.destroy_device_contents,
                "the study overwrites all that is on {device}; confirm with --destroy-device-contents"
            );
        }
        Ok(settings)
    }
}

fn names() -> PossibleValuesParser {
    let studies = ALL.iter().map(|it| PossibleValue::new(it.name).help(it.title));
    PossibleValuesParser::new(studies.chain([PossibleValue::new(EVERY).help("In one report")]))
}
