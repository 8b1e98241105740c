//! A run's main figures in a file, for a later run to be printed beside.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use turnstile_harness::markdown::{cell, table};
use turnstile_harness::stats::figure;

use crate::experiment::Experiment;
use crate::metric::{EXITS, Row};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Reference {
    version: u32,
    /// The lines that name the host, the clock and the builds.
    preamble: Vec<String>,
    /// Each key names a load, a contender and a metric.
    figures: BTreeMap<String, f64>,
}

impl Reference {
    pub fn new(preamble: &str) -> Self {
        let preamble = preamble.lines().map(String::from).collect();
        Self { version: VERSION, preamble, figures: BTreeMap::new() }
    }

    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let reference: Self = serde_json::from_slice(&fs::read(path)?)?;
            ensure!(reference.version == VERSION, "its version is not {VERSION}");
            Ok(reference)
        };
        read().with_context(|| format!("--beside {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        fs::write(path, text).with_context(|| format!("--record {}", path.display()))
    }

    /// Keeps the experiment's first metric, and its exits.
    pub fn add(&mut self, experiment: &Experiment, rows: &[Row<'_>]) {
        for row in rows {
            for metric in experiment.metrics.first().into_iter().chain([&EXITS]) {
                let Some(spread) = metric.of(row) else { continue };
                let key =
                    format!("{}, {}: {}", experiment.name, row.contender.name, metric.heading);
                self.figures.insert(key, (spread.median * 100.0).round() / 100.0);
            }
        }
    }

    /// A section of the report, with every figure that either run has.
    pub fn beside(&self, recorded: &Self) -> String {
        let mut keys: Vec<_> = recorded.figures.keys().collect();
        keys.extend(self.figures.keys().filter(|it| !recorded.figures.contains_key(*it)));
        let row = |key: &String| {
            let [was, is] = [recorded, self].map(|it| it.figures.get(key).copied());
            let change = match (was, is) {
                (Some(was), Some(is)) if was > 0.0 => {
                    Some(format!("{:+.1}%", 100.0 * (is / was - 1.0)))
                }
                _ => None,
            };
            vec![key.clone(), cell(was.map(figure)), cell(is.map(figure)), cell(change)]
        };
        let rows = keys.into_iter().map(row).collect();
        format!(
            "### Beside the recorded figures\n\n{}\nThe recorded run:\n\n{}\n",
            table(&["Figure", "Recorded", "Now", "Change"], 1, rows),
            recorded.preamble.join("\n")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_stands_beside_its_record_and_a_missing_one_shows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut recorded = Reference::new("- Clock: instructions.");
        recorded.figures = [("boot".into(), 800.0), ("gone".into(), 1.0)].into();
        recorded.save(file.path()).unwrap();
        let mut now = Reference::new("");
        now.figures = [("boot".into(), 840.0), ("new".into(), 2.0)].into();

        let text = now.beside(&Reference::load(file.path()).unwrap()).replace(' ', "");
        for line in
            ["|boot|800|840|+5.0%|", "|gone|1.00|–|–|", "|new|–|2.00|–|", "-Clock:instructions."]
        {
            assert!(text.contains(line), "{text}");
        }
    }
}
