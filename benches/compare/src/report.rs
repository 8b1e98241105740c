//! The results as Markdown.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use turnstile_harness::host::{self, has_cpu_flag};
use turnstile_harness::markdown::{cell, table};
use turnstile_harness::program::version_of;
use turnstile_harness::stats::{LEGEND, figure};

use crate::bench::Bench;
use crate::clock::Clock;
use crate::contender::Role;
use crate::contenders::Contenders;
use crate::experiment::Experiment;
use crate::image;
use crate::metric::{IDLE, Metric, Row, STOLEN};
use crate::options::Options;

pub fn preamble(bench: &Bench, contenders: &Contenders, options: &Options) -> Result<String> {
    let mut text = host_and_clock(bench)?;
    if bench.uses_image {
        let file_system = host::file_system(bench.directory())?;
        let mib = image::HOT.end >> 20;
        let kib = options.folio_kib;
        text += &format!("- Image: {mib} MiB on {file_system}, cached by {kib} KiB writes.\n");
    }
    if let Some(linux) = &bench.linux {
        text += &format!("- Kernel: {}.\n", linux.kernel.file_name().unwrap_or_default().display());
    }
    let or_none = |list: String| if list.is_empty() { "none".into() } else { list };
    let versions: Vec<_> = contenders.programs().map(version_of).collect::<Result<_>>()?;
    text += &format!("- Measured: {}.\n", or_none(versions.iter().unique().join("; ")));
    text += &format!("- Absent: {}.\n", or_none(contenders.absent.iter().unique().join("; ")));
    let Options { rounds, millis, attempts, files, .. } = options;
    let awake = if options.keep_awake { " --keep-awake" } else { "" };
    let flags =
        format!("--rounds {rounds} --millis {millis} --attempts {attempts} --files {files}{awake}");
    text += &format!("- {LEGEND}, with `{flags}`.\n");
    if options.profile {
        text += "- The figures include the profiler's own instructions and exits.\n";
    }
    if let Err(why) = &bench.kvm {
        text += &format!("- Exits are not counted: {why:#}.\n");
    }
    Ok(text)
}

fn host_and_clock(bench: &Bench) -> Result<String> {
    let host = host::describe()?;
    if bench.clock == Clock::Instructions {
        return Ok(format!(
            "- Host: {host}; emulated; {}.\n\
             - Clock: instructions of the guest, KVM, the host's kernel and the VMM together.\n",
            kvm()
        ));
    }
    let gigahertz = bench.tsc_khz as f64 / 1e6;
    let nesting = if has_cpu_flag("hypervisor") { ", itself a VM" } else { "" };
    Ok(format!("- Host: {host}; {gigahertz:.1} GHz{nesting}; {}.\n- Clock: real time.\n", kvm()))
}

fn kvm() -> &'static str {
    match (has_cpu_flag("vmx"), has_cpu_flag("svm")) {
        (true, _) => "KVM on VT-x",
        (_, true) => "KVM on AMD-V",
        _ if Path::new("/sys/module/kvm_pvm").exists() => "KVM on PVM, a software hypervisor",
        _ => "KVM without hardware virtualization",
    }
}

/// `mark` follows the title.
pub fn section(experiment: &Experiment, rows: &[Row<'_>], mark: &str) -> String {
    let mut metrics = experiment.metrics.clone();
    metrics.retain(|metric| rows.iter().any(|row| metric.of(row).is_some()));
    for disturbance in [STOLEN, IDLE] {
        if rows.iter().any(|row| disturbance.of(row).is_some_and(|it| it.median > 0.0)) {
            metrics.push(disturbance);
        }
    }
    let mut headings = vec!["Contender"];
    headings.extend(metrics.iter().map(|metric| metric.heading));
    let cells = |row: &Row<'_>| {
        let figures = metrics.iter().map(|metric| cell(metric.of(row)));
        [row.contender.name.into()].into_iter().chain(figures).collect()
    };
    let table = table(&headings, 1, rows.iter().map(cells).collect());
    let mut text = format!("### {}{mark}\n\n{table}", experiment.title);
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

/// The experiment's rows of the table of [`targets`], for those whose contenders were measured.
pub fn verdicts(experiment: &Experiment, rows: &[Row<'_>]) -> Vec<Vec<String>> {
    let mut verdicts = Vec::new();
    for target in &experiment.targets {
        let Some(outcome) = target.judge(rows) else { continue };
        let verdict = if outcome.met { "met" } else { "**missed**" };
        let (rival, theirs) = outcome.rival.unzip();
        verdicts.push(vec![
            experiment.title.into(),
            target.to_string(),
            verdict.into(),
            cell(rival),
            cell(theirs.map(figure)),
            figure(outcome.own),
            cell(theirs.map(|theirs| format!("{:.3}×", outcome.own / theirs))),
        ]);
    }
    verdicts
}

pub fn targets(verdicts: Vec<Vec<String>>, mark: &str) -> String {
    let headings = ["Load", "Target", "Verdict", "Rival", "Rival's", "Turnstile's", "Ratio"];
    format!("### Targets{mark}\n\n{}", table(&headings, 4, verdicts))
}
