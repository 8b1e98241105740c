//! Writes log records in Firecracker's form, to the file that its API names.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result};
use log::{LevelFilter, Metadata, Record};
use turnstile_sys as sys;

use super::config::{Level, Logger};

/// The logger of a process in Firecracker's mode. Clones share the settings and the file.
///
/// Until there is a file, warnings and errors go to stderr.
#[derive(Clone)]
pub struct Log {
    id: Arc<str>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    settings: Logger,
    file: Option<Arc<File>>,
    missed_lines: u64,
}

impl Log {
    pub(crate) fn new(id: &str) -> Self {
        Self { id: id.into(), state: Arc::default() }
    }

    /// How many lines could not be written.
    pub(crate) fn missed_lines(&self) -> u64 {
        sys::lock(&self.state).missed_lines
    }

    /// Applies the keys that `change` has, and returns all settings.
    pub(crate) fn update(&self, change: Logger) -> Result<Logger> {
        if let Some(path) = &change.log_path {
            let file = open_sink("log_path", path)?;
            sys::lock(&self.state).file = Some(Arc::new(file));
        }
        let settings = &mut sys::lock(&self.state).settings;
        *settings = Logger {
            log_path: change.log_path.or(settings.log_path.take()),
            level: change.level.or(settings.level),
            show_level: change.show_level.or(settings.show_level),
            show_log_origin: change.show_log_origin.or(settings.show_log_origin),
            module: change.module.or(settings.module.take()),
        };
        Ok(settings.clone())
    }
}

impl log::Log for Log {
    fn enabled(&self, metadata: &Metadata) -> bool {
        let State { settings, file, .. } = &*sys::lock(&self.state);
        let default = if file.is_some() { Level::Info } else { Level::Warn };
        let filter = match settings.level.unwrap_or(default) {
            Level::Off => LevelFilter::Off,
            Level::Error => LevelFilter::Error,
            Level::Warn => LevelFilter::Warn,
            Level::Info => LevelFilter::Info,
            Level::Debug => LevelFilter::Debug,
            Level::Trace => LevelFilter::Trace,
        };
        metadata.level() <= filter
            && settings.module.as_ref().is_none_or(|module| metadata.target().starts_with(module))
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let mut tags = format!("{}:{}", self.id, thread::current().name().unwrap_or("-"));
        let state = sys::lock(&self.state);
        if state.settings.show_level == Some(true) {
            tags += &format!(":{}", record.level());
        }
        if state.settings.show_log_origin == Some(true) {
            tags += &format!(":{}:{}", record.file().unwrap_or("-"), record.line().unwrap_or(0));
        }
        // A stderr that blocks must not hold up the threads that only ask `enabled`.
        let file = state.file.clone();
        drop(state);
        let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let line = format!("{} [{tags}] {}\n", time.trim_end_matches('Z'), record.args());
        // A line that does not fit in a FIFO is lost, so that it holds nothing up.
        let written = match file.as_deref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => io::stderr().write_all(line.as_bytes()),
        };
        if written.is_err() {
            sys::lock(&self.state).missed_lines += 1;
        }
    }

    fn flush(&self) {}
}

/// Opens a file, which is appended to, or a FIFO that need have no reader yet.
pub(crate) fn open_sink(key: &str, path: &Path) -> Result<File> {
    let opened = File::options()
        .read(true)
        .append(true)
        .create(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    opened.with_context(|| format!("{key} {}", path.display()))
}
