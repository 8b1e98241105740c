//! The experiments. A new suite is a module here, and a line in [`all`].

mod command;
mod crowd;
mod first_read;
mod footprint;
mod interference;
mod linux;
mod linux_fio;
mod load;
mod native;
mod requests;
mod storage;
mod stream;

use anyhow::{Result, bail};
use turnstile_harness::host;

use crate::experiment::{Experiment, Need};
use crate::options::{Options, choose};

pub fn all() -> Vec<Experiment> {
    let suites = [
        requests::on_disk(),
        storage::suite(),
        interference::suite(),
        footprint::suite(),
        crowd::suite(),
        requests::on_share(),
        first_read::suite(),
        stream::suite(),
        linux::suite(),
        linux_fio::suite(),
        command::suite(),
    ];
    suites.into_iter().flatten().collect()
}

/// The experiments that `--loads` names, or else all that can run.
pub fn select(options: &Options) -> Result<Vec<Experiment>> {
    let missing = |need: &Need| match need {
        Need::Kernel if options.kernel.is_none() => Some("--kernel"),
        Need::Rootfs if options.rootfs.is_none() => Some("--rootfs"),
        Need::Root if !host::is_root() => Some("sudo"),
        _ => None,
    };
    let mut chosen = Vec::new();
    for experiment in choose(all(), |experiment| experiment.name, &options.loads)? {
        match experiment.needs.iter().find_map(missing) {
            None => chosen.push(experiment),
            Some(_) if options.loads.is_empty() => {}
            Some(word) => bail!("the load `{}` needs `{word}`", experiment.name),
        }
    }
    Ok(chosen)
}
