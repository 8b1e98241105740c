//! One load, and so one table of the report.

use anyhow::Result;

use crate::bench::Bench;
use crate::contender::{Contender, Group};
use crate::metric::{Metric, Readings};
use crate::target::Target;

/// What `--loads` calls an experiment, and its title.
pub type Label = (&'static str, &'static str);

pub struct Experiment {
    pub name: &'static str,
    pub title: &'static str,
    pub group: Group,
    /// The table's columns. Remedies are judged by the first.
    pub metrics: &'static [Metric],
    pub targets: Vec<Target>,
    /// Whether [`Bench::image`] must be filled.
    pub uses_image: bool,
    pub needs: Vec<Need>,
    /// Which contenders of the group can take part. By default, all but `host`.
    pub admits: Box<dyn Fn(&Contender) -> bool>,
    /// More than one, if trials are short and vary much.
    pub trials_per_round: usize,
    /// Puts the host in a known state, and measures once.
    pub trial: Box<dyn Fn(Trial<'_>) -> Result<Readings>>,
}

/// What an experiment cannot run without.
#[derive(Clone, Copy)]
pub enum Need {
    Kernel,
    Rootfs,
    Root,
}

#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub bench: &'a Bench,
    pub contender: &'a Contender,
    /// The same for all contenders in a round, and never 0.
    pub seed: u64,
}

impl Experiment {
    pub fn new(
        (name, title): Label,
        group: Group,
        metrics: &'static [Metric],
        trial: impl Fn(Trial<'_>) -> Result<Readings> + 'static,
    ) -> Self {
        Self {
            name,
            title,
            group,
            metrics,
            targets: Vec::new(),
            uses_image: matches!(group, Group::Disk | Group::Share),
            needs: Vec::new(),
            admits: Box::new(|contender| !contender.is_host()),
            trials_per_round: 1,
            trial: Box::new(trial),
        }
    }
}
