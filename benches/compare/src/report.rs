//! The results as Markdown.

use crate::bench::Bench;
use crate::contender::{Lineup, Program, Role};
use crate::metric::{Metric, figure};
use crate::options::Options;
use crate::results::{Results, Row, Summary};
use crate::rounds::STOLEN;
use crate::suite::Experiment;
use crate::target::{Outcome, Verdict};
use crate::{host, image};

pub fn preamble(bench: &Bench, lineup: &Lineup, options: &Options) -> String {
    let programs = lineup.present.iter().filter_map(|contender| contender.program.as_ref());
    let mut versions = Vec::new();
    for binary in programs.flat_map(Program::binaries) {
        if !versions.contains(&binary.version.as_str()) {
            versions.push(&binary.version);
        }
    }
    let list = |items: &[&str]| if items.is_empty() { "none".into() } else { items.join("; ") };
    let mut facts = vec![format!("Host: {}.", host::describe(bench.tsc_khz))];
    facts.extend(bench.uses_image.then(|| {
        format!(
            "Image: {} MiB on {}, cached by {} KiB writes.",
            image::HOT.end >> 20,
            host::file_system(bench.directory()),
            bench.image.folio_bytes >> 10
        )
    }));
    facts.extend(bench.linux.as_ref().map(|linux| format!("Kernel: {}.", linux.kernel)));
    facts.extend([
        format!("Measured: {}.", list(&versions)),
        format!("Absent: {}.", list(&lineup.absent)),
        format!(
            "Medians of interleaved rounds, ± half the interquartile range, with \
             `--rounds {} --millis {} --attempts {}{}`.",
            options.rounds,
            options.millis,
            options.attempts,
            if options.keep_awake { " --keep-awake" } else { "" }
        ),
    ]);
    facts.extend(bench.kvm.as_ref().err().map(|why| format!("Exits are not counted: {why:#}.")));
    facts.iter().map(|fact| format!("- {fact}\n")).collect()
}

pub fn section(experiment: &dyn Experiment, results: &Results<'_>) -> String {
    let mut metrics = experiment.metrics();
    metrics.retain(|&metric| results.rows.iter().any(|row| row.summary(metric).is_some()));
    let robbed = |row: &Row<'_>| row.summary(STOLEN).is_some_and(|stolen| stolen.median > 0.0);
    metrics.extend(results.rows.iter().any(robbed).then_some(STOLEN));
    let headings = ["Contender"].into_iter().chain(metrics.iter().map(|metric| metric.heading));
    let rows = results.rows.iter().map(|row| {
        let cells = metrics.iter().map(|&metric| row.summary(metric).map_or(NOTHING.into(), cell));
        [row.contender.name.to_owned()].into_iter().chain(cells).collect()
    });
    let failures = results.rows.iter().filter_map(|row| {
        Some(format!("\n**{} failed:** {}\n", row.contender.name, row.failure.as_ref()?))
    });
    let table = table(headings, rows, 1);
    let remedies = metrics.first().map(|&metric| remedies(results, metric)).unwrap_or_default();
    format!("### {}\n\n{table}{remedies}{}", experiment.title(), failures.collect::<String>())
}

/// What each remedy multiplies `metric` by.
fn remedies(results: &Results<'_>, metric: Metric) -> String {
    let gain = |without: &Row<'_>| {
        let Role::Without { remedy, tuned } = without.contender.role else { return None };
        let with = results.rows.iter().find(|row| row.contender.name == tuned)?;
        let ratio = with.summary(metric)?.median / without.summary(metric)?.median;
        Some(format!("- {}: {ratio:.2}× the {}.\n", remedy.title(), metric.heading))
    };
    let gains: String = results.rows.iter().filter_map(gain).collect();
    if gains.is_empty() { gains } else { format!("\n{gains}") }
}

/// Takes each verdict with the title of its experiment.
pub fn targets(verdicts: &[(&str, Verdict)]) -> String {
    if verdicts.is_empty() {
        return String::new();
    }
    let headings = ["Load", "Target", "Verdict", "Rival", "Rival's", "Turnstile's", "Ratio"];
    let rows = verdicts.iter().map(|(title, verdict)| {
        let outcome = verdict.outcome.as_ref().map_or_else(unmeasured, outcome_cells);
        [(*title).to_owned(), verdict.wanted.clone()].into_iter().chain(outcome).collect()
    });
    format!("### Targets\n\n{}", table(headings, rows, 4))
}

const NOTHING: &str = "–";

fn unmeasured() -> [String; 5] {
    ["not measured", NOTHING, NOTHING, NOTHING, NOTHING].map(String::from)
}

fn outcome_cells(outcome: &Outcome) -> [String; 5] {
    let [rival, theirs, ratio] = match outcome.rival {
        Some((name, value)) => [name.into(), figure(value), format!("{:.2}×", outcome.own / value)],
        None => [NOTHING; 3].map(String::from),
    };
    let verdict = if outcome.met { "met" } else { "**missed**" };
    [verdict.into(), rival, theirs, figure(outcome.own), ratio]
}

fn cell(Summary { median, spread }: Summary) -> String {
    // Of a median that shows as nothing, a percentage says nothing.
    if median < 0.0005 {
        return figure(0.0);
    }
    format!("{} ±{:.0}%", figure(median), spread / median * 100.0)
}

/// Padded, so that it reads well in a terminal too. Columns of numbers follow those of text.
fn table<'a>(
    headings: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = Vec<String>>,
    text_columns: usize,
) -> String {
    let mut rows: Vec<Vec<_>> =
        [headings.into_iter().map(String::from).collect()].into_iter().chain(rows).collect();
    let widths: Vec<_> = (0..rows[0].len())
        .map(|column| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max))
        .collect();
    let rule = widths.iter().enumerate().map(|(column, width)| {
        "-".repeat(width - 1) + if column < text_columns { "-" } else { ":" }
    });
    rows.insert(1, rule.collect());
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (text, width))| {
            if column < text_columns {
                format!(" {text:<width$} |")
            } else {
                format!(" {text:>width$} |")
            }
        });
        format!("|{}\n", cells.collect::<String>())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_aligned_markdown() {
        let rows = [vec!["host".into(), cell(Summary { median: 20.0, spread: 1.0 })]];
        let expected = "| Who  |       µs |\n| ---- | -------: |\n| host | 20.0 ±5% |\n";
        assert_eq!(table(["Who", "µs"], rows.into_iter(), 1), expected);
    }
}
