//! The experiments. A new suite is a module here, and a line in [`all`].

mod block;
mod command;
mod crowd;
mod first_read;
mod footprint;
mod fs;
mod interference;
mod linux;
mod linux_fio;
mod load;
mod native;
mod storage;
mod stream;

use anyhow::{Result, bail};

use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::options::{Options, choose};
use crate::roster::Field;
use crate::target::Target;

/// One table of the report.
pub trait Experiment {
    /// What `--loads` calls it.
    fn name(&self) -> &'static str;

    fn title(&self) -> &'static str;

    /// The table's columns. Remedies are judged by the first.
    fn metrics(&self) -> Vec<Metric>;

    fn targets(&self) -> Vec<Target> {
        Vec::new()
    }

    /// Which contenders it is for.
    fn field(&self) -> Field {
        Field::Disk
    }

    /// Whether [`Bench::image`] must be filled for it.
    fn uses_image(&self) -> bool {
        matches!(self.field(), Field::Disk | Field::Share)
    }

    /// A flag that it cannot run without, and that was not given.
    fn missing_flag(&self, _: &Options) -> Option<&'static str> {
        None
    }

    /// Whether `contender` can take part. By default any VMM can.
    fn admits(&self, contender: &Contender) -> bool {
        contender.program.is_some()
    }

    /// More than one, if trials are short and vary much.
    fn trials_per_round(&self) -> usize {
        1
    }

    /// Puts the host in a known state, and measures once. All get the same `seed`, which is never 0.
    fn trial(&self, bench: &Bench, contender: &Contender, seed: u64) -> Result<Readings>;
}

pub fn all() -> Vec<Box<dyn Experiment>> {
    let suites = [
        block::suite(),
        storage::suite(),
        interference::suite(),
        footprint::suite(),
        crowd::suite(),
        fs::suite(),
        first_read::suite(),
        stream::suite(),
        linux::suite(),
        linux_fio::suite(),
        command::suite(),
    ];
    suites.into_iter().flatten().collect()
}

/// Those that `--loads` names, or else all that can run.
pub fn select(options: &Options) -> Result<Vec<Box<dyn Experiment>>> {
    let mut chosen = Vec::new();
    for experiment in choose(all(), |experiment| experiment.name(), &options.loads)? {
        match experiment.missing_flag(options) {
            None => chosen.push(experiment),
            Some(_) if options.loads.is_empty() => {}
            Some(flag) => bail!("the load `{}` needs `{flag}`", experiment.name()),
        }
    }
    Ok(chosen)
}
