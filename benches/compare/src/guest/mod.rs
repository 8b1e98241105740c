//! This program as the init of a Linux guest. It does the tasks, and prints what it has measured.

pub mod agent;
mod files;
mod fio;
mod sockets;
mod window;

use std::process::ExitCode;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, bail};
use rustix::termios::tcdrain;
use turnstile_bare::step::Link;

use crate::options::Options;
use crate::task::{Kind, RESULTS, Task, Window};

/// All `tasks` are of one kind. Returns only after a failure, which makes the kernel panic.
pub fn run(tasks: &[Task], options: &Options) -> ExitCode {
    // The console's exits and interrupts must not fall into a window, so all is printed at the end.
    match measure(tasks, options).and_then(|windows| Ok(serde_json::to_string(&windows)?)) {
        Ok(json) => println!("{RESULTS}{json}"),
        Err(error) => {
            eprintln!("the guest failed: {error:#}");
            // The panic drops what the console has yet to send. If this fails, nobody can be told.
            let _ = tcdrain(io::stderr());
            return ExitCode::FAILURE;
        }
    }
    loop {
        thread::park();
    }
}

fn measure(tasks: &[Task], options: &Options) -> Result<Vec<Window>> {
    let length = Duration::from_millis(options.millis);
    let Some(kind) = tasks.first().map(|task| task.kind()) else { bail!("there is no task") };
    if matches!(kind, Kind::Share | Kind::Mapping) {
        files::mount_share(kind == Kind::Mapping)?;
    }
    if tasks.iter().any(|task| task.link() == Some(Link::Net)) {
        sockets::bring_up_network()?;
    }
    let mut windows = Vec::new();
    let mut jobs = Vec::new();
    for &task in tasks {
        match task {
            Task::Fio(job) => jobs.push(job),
            Task::FileIo(operation, bytes) => {
                windows.push(files::requests(operation, bytes, length)?)
            }
            Task::Walk => windows.push(files::walk(options.files)?),
            Task::Unpack => windows.push(files::unpack(options.files)?),
            Task::ReadPmem => windows.push(files::read_pmem()?),
            Task::WriteDax => windows.push(files::write_dax()?),
            Task::Stream(link, operation) => {
                windows.push(sockets::stream(link, operation, length)?)
            }
            Task::RoundTrips(link) => windows.push(sockets::round_trips(link, length)?),
        }
    }
    if !jobs.is_empty() {
        files::touch_disk(fio::DISK)?;
        windows.extend(fio::run(&jobs, length)?);
    }
    Ok(windows)
}
