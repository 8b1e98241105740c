//! The results as Markdown and as JSON.

use anyhow::Result;
use turnstile_emulator::is_emulated_host;
use turnstile_harness::host::describe;
use turnstile_harness::markdown::{self, cell};
use turnstile_harness::stats::{LEGEND, Spread, figure, mean, p99};
use turnstile_study::passthrough::{
    BLOCK_READ, Bench, Fill, GUEST_STARTED, LAUNCHED, MEMORY_MIB, ROOT_MIB, STAGES,
};

use crate::results::{Results, Target, added, rounds, targets, times};

pub fn progress(results: &Results) -> String {
    let time = || format!("{} s", cell(rounds(results).pop().map(figure)));
    format!("{}: {}", results.contender.name, results.failure.clone().unwrap_or_else(time))
}

pub fn json(rows: &[Results]) -> Result<String> {
    let report = serde_json::json!({
        "is_emulated": is_emulated_host(),
        "host": describe()?.to_string(),
        "rows": rows,
        "targets": targets(rows),
    });
    Ok(format!("{report:#}\n"))
}

pub fn markdown(bench: &Bench<'_>, rows: &[Results]) -> Result<String> {
    let mut text = String::new();
    if is_emulated_host() {
        text += "**These times are emulated.** They compare the rows, and are not those of hardware.\n\n";
    }
    text += &format!(
        "{} VMs of {MEMORY_MIB} MiB at once, on a pmem root of {ROOT_MIB} MiB. Host: {}.\n\
         Seconds from the common start. {LEGEND}, of each round's mean.\n\n{}\n",
        bench.setup.addresses.len(),
        describe()?,
        totals(rows)
    );
    for results in rows {
        if let Some(failure) = &results.failure {
            text += &format!("**{} failed:** {failure}\n\n", results.contender.title);
        }
    }
    text += &format!("When each stage was done, mean / p99:\n\n{}\n", stages(rows));
    text += &format!("Filling the pool:\n\n{}\n", fills(rows));
    text.extend(targets(rows).iter().map(verdict));
    Ok(text)
}

fn totals(rows: &[Results]) -> String {
    let headings =
        ["Rounds", "First instruction", "p99", "Workload", "p99", "Added", "CPU time a VM"];
    table(rows, &headings, |it| {
        Some(vec![
            it.trials.len().to_string(),
            cell(it.spread(|trial| mean(trial.times(GUEST_STARTED)))),
            cell(p99(times(it, GUEST_STARTED)).map(figure)),
            cell(Spread::of(rounds(it))),
            cell(p99(times(it, BLOCK_READ)).map(figure)),
            cell(Spread::of(added(rows, it.contender.name))),
            cell(it.spread(|trial| mean(trial.vms.iter().map(|vm| vm.cpu_s)))),
        ])
    })
}

fn stages(rows: &[Results]) -> String {
    table(rows, &STAGES, |it| {
        let both =
            |stage| Some(format!("{:.2} / {:.2}", mean(times(it, stage))?, p99(times(it, stage))?));
        // Only Turnstile has a timeline.
        both(LAUNCHED)?;
        Some(STAGES.map(|stage| cell(both(stage))).into())
    })
}

fn fills(rows: &[Results]) -> String {
    let headings = ["Ready", "VMs served", "Wall time", "Wall time a VF", "CPU time a VF"];
    table(rows, &headings, |it| {
        let each =
            |value: fn(&Fill) -> f64| cell(it.spread(|trial| trial.fill.as_ref().map(value)));
        Some(vec![
            it.trials.first()?.fill.as_ref()?.devices.to_string(),
            cell(
                it.spread(|trial| Some(trial.vms.iter().filter(|vm| vm.is_pooled).count() as f64)),
            ),
            each(|fill| fill.wall_s),
            each(|fill| fill.wall_s / fill.devices as f64),
            each(|fill| fill.cpu_s / fill.devices as f64),
        ])
    })
}

fn verdict(target: &Target) -> String {
    let Target { against, most_percent, .. } = target;
    let mut outcome = String::from("not measured");
    if let (Some(percent), Some(is_met)) = (target.percent, target.is_met) {
        let word = if is_met { "met" } else { "missed" };
        let rounds: Vec<_> = target.percent_by_round.iter().map(|it| format!("{it:.0}%")).collect();
        outcome = format!("**{word}**, at {percent:.0}% (by round: {})", rounds.join(", "));
    }
    format!(
        "- Target: all four changes add at most {most_percent}% of what {against} adds: {outcome}.\n"
    )
}

/// Leaves out the rows that have failed, and those that have no cells.
fn table(
    rows: &[Results],
    headings: &[&str],
    cells: impl Fn(&Results) -> Option<Vec<String>>,
) -> String {
    let row = |it: &Results| Some([vec![it.contender.title.into()], cells(it)?].concat());
    let rows = rows.iter().filter(|it| it.failure.is_none()).filter_map(row);
    markdown::table(&[&[""], headings].concat(), 1, rows.collect())
}
