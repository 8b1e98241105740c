//! `turnstile top`: the live rates of this user's VMs.

mod screen;
mod view;

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use turnstile::Stats;
use turnstile_api::control::fetch_all_stats;
use turnstile_sys::Context;

use crate::args::parse_interval;
use crate::failure::Failure;
use crate::output::ignore_broken_pipe;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Options {
    /// The time between two readings, such as 250ms or 10s
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,

    /// Print the rates over one interval and exit, as happens anyway without a terminal
    #[arg(long)]
    once: bool,
}

/// What a VM did over the last interval, or since its start if it is new.
struct Reading {
    id: String,
    /// The VM's uptime and its counts over the interval, unless it did not answer.
    span: Option<(u64, Stats)>,
}

/// Remembers each VM's last statistics.
#[derive(Default)]
struct Watcher(BTreeMap<String, Option<Stats>>);

impl Watcher {
    fn read(&mut self) -> Vec<Reading> {
        let before = std::mem::replace(&mut self.0, fetch_all_stats());
        let read = |(id, now): (&String, &Option<Stats>)| {
            let span = now.as_ref().map(|now| {
                // Another VM may have taken the ID since, and it has another timeline.
                let is_same = |it: &&Stats| it.timeline.first() == now.timeline.first();
                let earlier = before.get(id).and_then(Option::as_ref).filter(is_same);
                (now.elapsed_ns, earlier.map_or_else(|| now.clone(), |earlier| now.since(earlier)))
            });
            Reading { id: id.clone(), span }
        };
        self.0.iter().map(read).collect()
    }
}

pub fn run(options: Options) -> Result<u8, Failure> {
    let is_interactive = !options.once && io::stdin().is_terminal() && io::stdout().is_terminal();
    let show = if is_interactive { screen::run } else { print_once };
    ignore_broken_pipe(show(options.interval)).context("show the VMs")?;
    Ok(0)
}

fn print_once(interval: Duration) -> io::Result<()> {
    let mut watcher = Watcher::default();
    if !watcher.read().is_empty() {
        thread::sleep(interval);
    }
    let mut readings = watcher.read();
    view::sort(&mut readings, view::DEFAULT_SORT);
    let details = readings.iter().flat_map(view::details);
    let lines = view::overview(&readings).into_iter().chain(details);
    io::stdout().write_all(lines.map(|line| line + "\n").collect::<String>().as_bytes())
}
