//! Reports the statistics of a run, while it lasts and once it is over.

mod files;
mod hints;
mod lines;
mod table;

use std::io::{self, Write};
use std::sync::Arc;

use files::JsonFile;
pub use files::{ReportFiles, remove_stale_json};
use lines::Lines;
use turnstile::Stats;
use turnstile_api::control::{self, ControlSocket, SessionHandler, StatsSource};
use turnstile_sys::Context;

use crate::args::VmArgs;
use crate::failure::Failure;
use crate::signals::Signals;
use crate::units::counted;

/// The control socket, and every report that the flags ask for.
pub struct Reports<'a> {
    args: &'a VmArgs,
    socket: Option<ControlSocket>,
    files: ReportFiles,
    lines: Option<Lines>,
    source: Option<StatsSource>,
}

impl<'a> Reports<'a> {
    /// Binds the socket now, so that an ID that is taken does not cost a whole run.
    pub fn open(args: &'a VmArgs, files: ReportFiles, signals: &Signals) -> Result<Self, Failure> {
        let socket = match &args.id {
            Some(id) => match ControlSocket::bind(id) {
                Ok(socket) => Some(socket),
                Err(error) => return Err(Failure::configuration(format!("--id {id}: {error}"))),
            },
            // A VM that was given no ID runs without a socket where it cannot have one.
            None => ControlSocket::bind_near(&std::process::id().to_string()),
        };
        register_socket(socket.as_ref(), signals);
        Ok(Self { args, socket, files, lines: None, source: None })
    }

    /// The VM's ID, unless it has no control socket.
    pub fn id(&self) -> Option<&str> {
        self.socket.as_ref().map(ControlSocket::id)
    }

    /// Starts the reports that last as long as the VM.
    pub fn start(&mut self, source: StatsSource, sessions: SessionHandler) -> Result<(), Failure> {
        if let Some(file) = self.files.lines.take() {
            self.lines = Some(Lines::start(file, self.args.stats_interval, Arc::clone(&source))?);
        }
        if let Some(socket) = &self.socket {
            socket.serve_with(Arc::clone(&source), Some(sessions)).context("start a thread")?;
        }
        self.source = Some(source);
        Ok(())
    }

    /// Writes the final reports, unless the emulated host ended before it had any statistics.
    pub fn finish(self) -> Result<(), Failure> {
        let Some(stats) = self.source.as_ref().and_then(|source| source()) else { return Ok(()) };
        drop(self.socket);
        // A file comes first, since stderr may be a pipe that nobody reads. A stream comes last, so
        // that the JSON ends an output that it shares with stderr.
        let json_written = match self.files.json {
            Some(file @ JsonFile::Atomic(_)) => {
                let written = file.write(&stats);
                print_summary(&stats, self.args);
                written
            }
            stream => {
                print_summary(&stats, self.args);
                stream.map_or(Ok(()), |stream| stream.write(&stats))
            }
        };
        let lines_written = self.lines.map_or(Ok(()), Lines::finish);
        if let Some(path) = &self.args.stats_json {
            json_written.context(format!("write {}", path.display()))?;
        }
        if let Some(path) = &self.args.stats_lines {
            lines_written.context(format!("write {}", path.display()))?;
        }
        Ok(())
    }
}

/// Warns of the devices' errors, and prints the table of `--stats`.
fn print_summary(stats: &Stats, args: &VmArgs) {
    for device in &stats.devices {
        if let Some(error) = &device.last_error {
            let errors = counted(device.total.errors, "error");
            log::warn!("{}: {errors}; the last: {error}", device.id);
        }
    }
    if args.stats {
        let text = table::render(stats) + &hints::render(stats, args);
        // A closed stderr leaves nobody to tell.
        let _ = io::stderr().write_all(text.as_bytes());
    }
}

/// Has a forced exit remove the control socket, and warns if its clients will not find it.
pub fn register_socket(socket: Option<&ControlSocket>, signals: &Signals) {
    if let Some(socket) = socket {
        signals.before_forced_exit(socket.remover());
    }
    match control::directory_warning() {
        Some(warning) => log::warn!("{warning}"),
        None if socket.is_none() => log::warn!("the VM has no control socket; --id says why"),
        None => {}
    }
}
