//! The experiments. A new suite is a module here, and a line in [`all`].
//!
//! An experiment names its columns, says which contenders can take part, and has a function that
//! runs one trial. For a Linux guest it has a `Task` instead, whose two sides are in `guest/` and
//! `session/`.

mod balloon;
mod clones;
mod command;
mod crowd;
mod first_read;
mod footprint;
mod formats;
mod interference;
mod linux;
mod linux_tasks;
mod load;
mod native;
mod requests;
mod snapshots;
mod storage;
mod stream;

use anyhow::{Result, bail};
use turnstile_harness::host;

use crate::clock::Clock;
use crate::experiment::{Experiment, Need};
use crate::options::{Options, choose};

pub fn all(clock: Clock) -> Vec<Experiment> {
    let suites = [
        requests::on_disk(),
        storage::suite(),
        interference::suite(),
        formats::suite(),
        footprint::suite(),
        snapshots::suite(),
        crowd::suite(),
        requests::on_share(),
        first_read::suite(),
        stream::suite(),
        linux_tasks::on_disk(clock),
        linux_tasks::on_share(clock),
        linux_tasks::on_mappings(clock),
        linux_tasks::on_sockets(clock),
        linux::suite(clock),
        clones::suite(clock),
        balloon::suite(),
        command::suite(),
    ];
    suites.into_iter().flatten().collect()
}

/// The experiments that `--loads` names, or else all that can run.
pub fn select(options: &Options) -> Result<Vec<Experiment>> {
    let missing = |need: &Need| match need {
        Need::Kernel if options.kernel.is_none() => Some("`--kernel`"),
        Need::Rootfs if options.rootfs.is_none() => Some("`--rootfs`"),
        Need::Root if !options.instruction_clock && !host::is_root() => Some("root"),
        _ => None,
    };
    let mut chosen = Vec::new();
    for experiment in choose(all(options.clock()), |experiment| experiment.name, &options.loads)? {
        let mut lack = experiment.needs.iter().find_map(missing);
        if options.instruction_clock && !experiment.needs.contains(&Need::Kernel) {
            lack = Some("real time");
        }
        match lack {
            None => chosen.push(experiment),
            Some(_) if options.loads.is_empty() => {}
            Some(word) => bail!("the load `{}` needs {word}", experiment.name),
        }
    }
    Ok(chosen)
}
