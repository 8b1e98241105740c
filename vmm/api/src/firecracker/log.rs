//! The log, in Firecracker's form.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::panic::Location;
use std::path::Path;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::config::Logger;

/// All lines count as this module's.
const MODULE: &str = "turnstile";

/// How much a line matters. A log takes those up to its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
#[expect(missing_docs, reason = "they are the usual ones")]
pub enum Level {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

/// Until it has a file, warnings and errors go to stderr.
pub struct Log {
    id: String,
    settings: Logger,
    file: Option<File>,
}

impl Log {
    pub(crate) fn new(id: String) -> Self {
        Self { id, settings: Logger::default(), file: None }
    }

    /// What `change` leaves out stays as it is.
    pub(crate) fn update(&mut self, change: Logger) -> Result<&Logger> {
        self.file = change.log_path.as_deref().map(open_sink).transpose()?.or(self.file.take());
        let old = std::mem::take(&mut self.settings);
        self.settings = Logger {
            log_path: change.log_path.or(old.log_path),
            level: change.level.or(old.level),
            show_level: change.show_level.or(old.show_level),
            show_log_origin: change.show_log_origin.or(old.show_log_origin),
            module: change.module.or(old.module),
        };
        Ok(&self.settings)
    }

    /// A line that does not fit in a FIFO is lost, and holds nothing up.
    #[track_caller]
    pub fn say(&self, level: Level, text: impl Display) {
        let Logger { level: most, show_level, show_log_origin, module, .. } = &self.settings;
        let usual = if self.file.is_some() { Level::Info } else { Level::Warn };
        if level > most.unwrap_or(usual)
            || module.as_ref().is_some_and(|it| !MODULE.starts_with(it))
        {
            return;
        }
        let mut tags = vec![self.id.clone(), "main".into()];
        tags.extend((*show_level == Some(true)).then(|| format!("{level:?}").to_uppercase()));
        let caller = Location::caller();
        tags.extend(
            (*show_log_origin == Some(true))
                .then(|| format!("{}:{}", caller.file(), caller.line())),
        );
        let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let line = format!("{} [{}] {text}\n", time.trim_end_matches('Z'), tags.join(":"));
        let _ = match &self.file {
            Some(file) => (&*file).write_all(line.as_bytes()),
            None => io::stderr().write_all(line.as_bytes()),
        };
    }
}

/// A file, which is appended to, or a FIFO that need have no reader yet.
pub(crate) fn open_sink(path: &Path) -> Result<File> {
    let opened = File::options()
        .read(true)
        .append(true)
        .create(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    opened.with_context(|| path.display().to_string())
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.to_lowercase().as_str() {
            "off" => Self::Off,
            "error" => Self::Error,
            "warn" | "warning" => Self::Warn,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => return Err(format!("{text} is not Off, Error, Warning, Info, Debug or Trace")),
        })
    }
}

impl TryFrom<String> for Level {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
