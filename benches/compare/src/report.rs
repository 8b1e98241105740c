//! The results as Markdown.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use turnstile_harness::host::{self, has_cpu_flag};
use turnstile_harness::markdown::{cell, table};
use turnstile_harness::stats::{LEGEND, figure};

use crate::bench::Bench;
use crate::contender::Role;
use crate::contenders::Contenders;
use crate::experiment::Experiment;
use crate::image;
use crate::metric::{Metric, Row};
use crate::options::Options;
use crate::rounds::STOLEN;

pub fn preamble(bench: &Bench, contenders: &Contenders, options: &Options) -> Result<String> {
    let gigahertz = bench.tsc_khz as f64 / 1e6;
    let nesting = if has_cpu_flag("hypervisor") { ", itself a VM" } else { "" };
    let mut text =
        format!("- Host: {}; {gigahertz:.1} GHz{nesting}; {}.\n", host::describe()?, kvm());
    if bench.uses_image {
        let file_system = host::file_system(bench.directory())?;
        let mib = image::HOT.end >> 20;
        let kib = options.folio_kib;
        text += &format!("- Image: {mib} MiB on {file_system}, cached by {kib} KiB writes.\n");
    }
    if let Some(linux) = &bench.linux {
        text += &format!("- Kernel: {}.\n", linux.kernel.display());
    }
    let or_none = |list: String| if list.is_empty() { "none".into() } else { list };
    text += &format!("- Measured: {}.\n", or_none(contenders.versions.iter().unique().join("; ")));
    text += &format!("- Absent: {}.\n", or_none(contenders.absent.iter().unique().join("; ")));
    let Options { rounds, millis, attempts, .. } = options;
    let awake = if options.keep_awake { " --keep-awake" } else { "" };
    let flags = format!("--rounds {rounds} --millis {millis} --attempts {attempts}{awake}");
    text += &format!("- {LEGEND}, with `{flags}`.\n");
    if let Err(why) = &bench.kvm {
        text += &format!("- Exits are not counted: {why:#}.\n");
    }
    Ok(text)
}

fn kvm() -> &'static str {
    match (has_cpu_flag("vmx"), has_cpu_flag("svm")) {
        (true, _) => "KVM on VT-x",
        (_, true) => "KVM on AMD-V",
        _ if Path::new("/sys/module/kvm_pvm").exists() => "KVM on PVM, a software hypervisor",
        _ => "KVM without hardware virtualization",
    }
}

pub fn section(experiment: &Experiment, rows: &[Row<'_>]) -> String {
    let mut metrics = experiment.metrics.to_vec();
    metrics.retain(|metric| rows.iter().any(|row| metric.of(row).is_some()));
    if rows.iter().any(|row| STOLEN.of(row).is_some_and(|stolen| stolen.median > 0.0)) {
        metrics.push(STOLEN);
    }
    let mut headings = vec!["Contender"];
    headings.extend(metrics.iter().map(|metric| metric.heading));
    let cells = |row: &Row<'_>| {
        let figures = metrics.iter().map(|metric| cell(metric.of(row)));
        [row.contender.name.into()].into_iter().chain(figures).collect()
    };
    let table = table(&headings, 1, rows.iter().map(cells).collect());
    let mut text = format!("### {}\n\n{table}", experiment.title);
    let gains: String = rows.iter().filter_map(|row| gain(row, rows, *metrics.first()?)).collect();
    if !gains.is_empty() {
        text += &format!("\n{gains}");
    }
    for row in rows {
        if let Some(failure) = &row.failure {
            text += &format!("\n**{} failed:** {failure}\n", row.contender.name);
        }
    }
    text
}

/// If the row `without` lacks a remedy, says what that remedy multiplies `metric` by.
fn gain(without: &Row<'_>, rows: &[Row<'_>], metric: Metric) -> Option<String> {
    let Role::Without { remedy, tuned } = without.contender.role else { return None };
    let with = rows.iter().find(|row| row.contender.name == tuned)?;
    let ratio = metric.of(with)?.median / metric.of(without)?.median;
    Some(format!("- {}: {ratio:.2}× the {}.\n", remedy.title(), metric.heading))
}

/// The experiment's rows of the table of [`targets`].
pub fn verdicts(experiment: &Experiment, rows: &[Row<'_>]) -> Vec<Vec<String>> {
    let mut verdicts = Vec::new();
    for target in &experiment.targets {
        let outcome = target.judge(rows);
        let verdict =
            outcome.map_or("not measured", |it| if it.met { "met" } else { "**missed**" });
        let own = outcome.map(|it| it.own);
        let (rival, theirs) = outcome.and_then(|it| it.rival).unzip();
        verdicts.push(vec![
            experiment.title.into(),
            target.to_string(),
            verdict.into(),
            cell(rival),
            cell(theirs.map(figure)),
            cell(own.map(figure)),
            cell(own.zip(theirs).map(|(own, theirs)| format!("{:.2}×", own / theirs))),
        ]);
    }
    verdicts
}

pub fn targets(verdicts: Vec<Vec<String>>) -> String {
    let headings = ["Load", "Target", "Verdict", "Rival", "Rival's", "Turnstile's", "Ratio"];
    format!("### Targets\n\n{}", table(&headings, 4, verdicts))
}
