//! What the command tells of a run, while it lasts and once it is over.

mod files;
mod hints;
mod lines;
mod table;

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use files::JsonFile;
pub use files::{ReportFiles, remove_stale_json};
use lines::Lines;
use turnstile::Stats;
use turnstile_api::control::ControlSocket;
pub use turnstile_api::control::StatsSource;

use crate::args::VmArgs;
use crate::failure::Failure;
use crate::say;
use crate::signals::Signals;
use crate::units::counted;

/// All that the flags ask to be told.
pub struct Reports<'a> {
    args: &'a VmArgs,
    socket: Option<ControlSocket>,
    files: ReportFiles,
    lines: Option<Lines>,
}

impl<'a> Reports<'a> {
    /// Binds the socket now, so that an ID that is taken does not cost a whole run.
    pub fn open(args: &'a VmArgs, files: ReportFiles, signals: &Signals) -> Result<Self, Failure> {
        Ok(Self { args, socket: bind(args.id.as_deref(), signals)?, files, lines: None })
    }

    /// Starts those that last as long as the VM.
    pub fn follow(&mut self, source: &StatsSource) -> Result<(), Failure> {
        let failed = |error| Failure::host("start a thread", error);
        let start = |file| Lines::start(file, self.args.stats_interval, Arc::clone(source));
        self.lines = self.files.lines.take().map(start).transpose().map_err(failed)?;
        self.socket.iter().try_for_each(|socket| socket.serve(Arc::clone(source))).map_err(failed)
    }

    pub fn finish(self, stats: &Stats) -> Result<(), Failure> {
        drop(self.socket);
        let write = |file: JsonFile| file.write(&(serde_json::to_string_pretty(stats)? + "\n"));
        // A file comes first, since stderr may be a pipe that nobody reads. A stream comes last, so
        // that the JSON ends an output that it shares with stderr.
        let mut json = None;
        let mut stream = None;
        match self.files.json {
            Some(file @ JsonFile::Atomic(_)) => json = Some(write(file)),
            other => stream = other,
        }
        for device in &stats.devices {
            if let Some(error) = &device.last_error {
                say!(
                    "warning: {}: {}; the last: {error}",
                    device.id,
                    counted(device.total.errors, "error")
                );
            }
        }
        if self.args.stats {
            // With stderr gone there is nobody to tell.
            let _ = io::stderr()
                .write_all((table::render(stats) + &hints::render(stats, self.args)).as_bytes());
        }
        if let Some(stream) = stream {
            json = Some(write(stream));
        }
        let lines = self.lines.map(Lines::finish);
        check_written(self.args.stats_json.as_deref(), json)?;
        check_written(self.args.stats_lines.as_deref(), lines)
    }
}

fn check_written(path: Option<&Path>, outcome: Option<io::Result<()>>) -> Result<(), Failure> {
    match (path, outcome) {
        (Some(path), Some(Err(error))) => {
            Err(Failure::host(&format!("write {}", path.display()), error))
        }
        _ => Ok(()),
    }
}

/// A VM that was given no ID runs without a socket where it cannot have one.
fn bind(id: Option<&str>, signals: &Signals) -> Result<Option<ControlSocket>, Failure> {
    let refuse = |id, error| Failure::configuration(format!("--id {id}: {error}"));
    let socket = match id {
        Some(id) => Some(ControlSocket::bind(id).map_err(|error| refuse(id, error))?),
        None => ControlSocket::bind_near(&std::process::id().to_string()),
    };
    if let Some(socket) = &socket {
        signals.before_forced_exit(socket.remover());
    }
    warn_if_misplaced(socket.as_ref());
    Ok(socket)
}

/// Says so if the control socket is not where its clients will look for it.
pub fn warn_if_misplaced(socket: Option<&ControlSocket>) {
    match turnstile_api::control::directory_warning() {
        Some(warning) => say!("warning: {warning}"),
        None if socket.is_none() => say!("warning: the VM has no control socket; --id says why"),
        None => {}
    }
}
