//! What a run keeps: `results.json`, in format 1. Keys are only ever added.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::settings::Settings;
use crate::stack::Stack;

pub const FILE: &str = "results.json";
const FORMAT: u64 = 1;

pub type Counts = BTreeMap<String, u64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    format: u64,
    pub host: Host,
    pub settings: Settings,
    /// The version of each stack that is there, and of each tool.
    pub versions: BTreeMap<String, String>,
    /// The studies, stacks and probes that this host lacks, each with the reason.
    pub unavailable: BTreeMap<String, String>,
    pub trials: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub job: Job,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// One trial's place in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub study: String,
    pub stack: Stack,
    pub case: String,
    /// Counted from 1.
    pub round: u32,
}

/// The error of a trial that takes what this host lacks, which is no failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Measured(Measurement),
    Skipped(String),
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    /// What is drawn and compared. A name ends in its unit, or for a point of a curve in `@ X`.
    pub figures: BTreeMap<String, f64>,
    /// What the figures were worked out from.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub counts: Counts,
    /// The names of what was counted.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lists: BTreeMap<String, Vec<String>>,
}

impl Results {
    pub fn new(host: Host, settings: Settings) -> Self {
        let (versions, unavailable, trials) = Default::default();
        Self { format: FORMAT, host, settings, versions, unavailable, trials }
    }

    /// `path` is the file, or its directory.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(FILE) } else { path.into() };
        let read = || {
            let text = fs::read_to_string(&path)?;
            let json: serde_json::Value =
                serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            let is_study = json["format"].is_u64() && json["trials"].is_array();
            ensure!(is_study, "these are not a study's results");
            let format = &json["format"];
            ensure!(*format == FORMAT, "format {format} is for a newer Turnstile");
            Ok(serde_json::from_value(json)?)
        };
        read().with_context(|| path.display().to_string())
    }

    pub fn note_unavailable(&mut self, name: impl ToString, why: &anyhow::Error) {
        self.unavailable.insert(name.to_string(), format!("{why:#}"));
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        replace(&dir.join(FILE), &serde_json::to_vec_pretty(self)?)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}, {}, round {}", self.study, self.stack, self.case, self.round)
    }
}

impl Outcome {
    pub fn measurement(&self) -> Option<&Measurement> {
        if let Self::Measured(measurement) = self { Some(measurement) } else { None }
    }

    /// Why there is no measurement.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Measured(_) => None,
            Self::Skipped(reason) | Self::Failed(reason) => Some(reason),
        }
    }
}

impl Measurement {
    /// Leaves out what is no number, such as a share of nothing.
    pub fn add(&mut self, name: impl Into<String>, value: f64) {
        if value.is_finite() {
            self.figures.insert(name.into(), value);
        }
    }

    pub fn with(mut self, name: impl Into<String>, value: f64) -> Self {
        self.add(name, value);
        self
    }

    /// Adds each under `group: NAME`.
    pub fn add_counts(&mut self, group: &str, counts: &Counts) {
        self.counts.extend(counts.iter().map(|(name, it)| (format!("{group}: {name}"), *it)));
    }
}

/// The name of the figure for one point of the curve `name`.
pub fn point(name: &str, x: impl fmt::Display) -> String {
    format!("{name} @ {x}")
}

/// Whenever this is cut short, the file is the old one or the new one.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(&draft, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A made-up run in format 1, which later versions must go on reading.
#[cfg(test)]
pub fn sample() -> Results {
    Results::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1.json").as_ref()).unwrap()
}
