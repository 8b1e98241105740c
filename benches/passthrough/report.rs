//! The results as Markdown and as JSON.

use anyhow::Result;
use turnstile_emulator::{has_instruction_clock, is_emulated_host};
use turnstile_harness::markdown::{self, cell};
use turnstile_harness::stats::{LEGEND, Spread, figure, mean, p99};
use turnstile_study::passthrough::{
    BLOCK_READ, Bench, Fill, GUEST_STARTED, LAUNCHED, MEMORY_MIB, ROOT_MIB, STAGES, describe_host,
};

use crate::results::{Cost, Removal, Results, added, removals, rounds, times};

pub fn progress(results: &Results) -> String {
    let time = || format!("{} s", cell(rounds(results, Cost::Start).pop().map(figure)));
    format!("{}: {}", results.contender.name, results.failure.clone().unwrap_or_else(time))
}

pub fn json(rows: &[Results]) -> Result<String> {
    let report = serde_json::json!({
        "is_emulated": is_emulated_host(),
        "instruction_clock": has_instruction_clock(),
        "host": describe_host()?,
        "rows": rows,
        "removals": removals(rows),
    });
    Ok(format!("{report:#}\n"))
}

pub fn markdown(bench: &Bench<'_>, rows: &[Results]) -> Result<String> {
    let mut text = format!(
        "{}\n\n{} VMs of {MEMORY_MIB} MiB at once, on a pmem root of {ROOT_MIB} MiB.\n\
         Seconds from the common start. {LEGEND}, of each round's mean.\n\n{}\n",
        describe_host()?,
        bench.setup.addresses.len(),
        totals(rows)
    );
    for results in rows {
        if let Some(failure) = &results.failure {
            text += &format!("**{} failed:** {failure}\n\n", results.contender.title);
        }
    }
    text += &format!("When each stage was done, mean / p99:\n\n{}\n", stages(rows));
    text += &format!("Filling the pool:\n\n{}\n", fills(rows));
    text.extend(removals(rows).iter().filter_map(removal_line));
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
            cell(Spread::of(rounds(it, Cost::Start))),
            cell(p99(times(it, BLOCK_READ)).map(figure)),
            cell(Spread::of(added(rows, it.contender.name, Cost::Start))),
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

fn removal_line(removal: &Removal) -> Option<String> {
    let against = if removal.against == "ch" { "Cloud Hypervisor's" } else { "plain" };
    let cost = match removal.cost {
        Cost::Start => "a start, with the pool filled beforehand",
        Cost::StartAfterFill => "a start, with the time of the pool's fill added",
        Cost::CpuWithFill => "CPU time, with that of the pool's fill added",
    };
    let percent = Spread::of(removal.percent_by_round.iter().copied())?.with_range();
    Some(format!(
        "- Of what {against} passthrough adds to {cost}, the four changes remove {percent} percent.\n"
    ))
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
