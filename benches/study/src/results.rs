//! What a run keeps: `results.json`, in format 1. Keys are only ever added.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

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
    /// When the run began, in UTC.
    pub started: Option<String>,
    pub build: Option<Build>,
    pub host: Host,
    /// What about the host may disturb the figures.
    #[serde(default)]
    pub warnings: Vec<String>,
    pub settings: Settings,
    /// The version of each stack that is there, and of each tool.
    pub versions: BTreeMap<String, String>,
    /// The studies, stacks and probes that this host lacks, each with the reason.
    pub unavailable: BTreeMap<String, String>,
    pub trials: Vec<Record>,
}

/// The Turnstile that measured, and was measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    /// The commit ends in `-dirty` if files had been changed. A build outside Git has none.
    pub commit: Option<String>,
    pub debug: bool,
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
    /// The sandbox's script, and its clients' command lines.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<String>,
}

impl Results {
    pub fn new(host: Host, settings: Settings) -> Self {
        let commit = option_env!("TURNSTILE_COMMIT").map(String::from);
        Self {
            format: FORMAT,
            started: Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string()),
            build: Some(Build { commit, debug: cfg!(debug_assertions) }),
            host,
            warnings: Vec::new(),
            settings,
            versions: BTreeMap::new(),
            unavailable: BTreeMap::new(),
            trials: Vec::new(),
        }
    }

    /// How the Turnstile that ran may differ from what users run. Every figure carries this mark.
    pub fn caveat(&self) -> Option<&'static str> {
        let Some(build) = &self.build else { return Some("unrecorded build") };
        match (build.debug, self.settings.no_sandbox) {
            (true, true) => Some("debug build without its sandbox"),
            (true, false) => Some("debug build"),
            (false, true) => Some("build without its sandbox"),
            (false, false) => None,
        }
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

/// A made-up run of a release build on hardware, without trials.
#[cfg(test)]
pub fn on_hardware() -> Results {
    let mut results = sample();
    results.host.emulated = false;
    results.build = Some(Build { commit: None, debug: false });
    results.settings.stacks.clear();
    results.settings.file_io.file_mib = 1024;
    results.trials.clear();
    results
}

#[cfg(test)]
impl Results {
    /// Adds a trial for each round's value of one figure.
    pub fn add_rounds(&mut self, stack: &Stack, [study, case, figure]: [&str; 3], values: &[f64]) {
        for (round, value) in (1..).zip(values) {
            let job = Job { study: study.into(), stack: stack.clone(), case: case.into(), round };
            let outcome = Outcome::Measured(Measurement::default().with(figure, *value));
            self.trials.push(Record { job, outcome });
        }
    }
}
