//! `turnstile top`: the live rates of this user's VMs, and for root of every user's.

mod screen;
mod view;
mod watcher;

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use turnstile_sys::Context;
use watcher::Watcher;

use crate::args::parse_interval;
use crate::failure::Failure;
use crate::output::{ignore_broken_pipe, printable};

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Options {
    /// The time between two readings, such as 250ms or 10s
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,

    /// Print the rates over one interval and exit, as happens anyway without a terminal
    #[arg(long)]
    once: bool,
}

pub fn run(options: Options) -> Result<u8, Failure> {
    let is_interactive = !options.once && io::stdin().is_terminal() && io::stdout().is_terminal();
    let show = if is_interactive { screen::run } else { print_once };
    ignore_broken_pipe(show(options.interval)).context("show the VMs")?;
    Ok(0)
}

fn print_once(interval: Duration) -> io::Result<()> {
    let mut watcher = Watcher::default();
    if !watcher.read(None).is_empty() {
        thread::sleep(interval);
    }
    let mut readings = watcher.read(None);
    view::sort(&mut readings, view::DEFAULT_SORT);
    let details = readings.iter().flat_map(view::details);
    let lines = view::overview(&readings).into_iter().chain(details);
    io::stdout().write_all(lines.map(|line| printable(&line) + "\n").collect::<String>().as_bytes())
}
