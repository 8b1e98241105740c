//! What the report says of start-up.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use turnstile_harness::stats::sorted;

use super::ablation::{self, CPU_WITH_REFILL, VMS, stage_mean, stage_p99};
use super::crowd::{self, Crowd, MEAN, MEMORY, P99};
use super::{ALONE, tasks};
use crate::chart::{Bar, Chart, Panel};
use crate::claim::{Claim, Evidence, is_less, is_more};
use crate::passthrough::{BLOCK_READ, STAGES};
use crate::rounds::Rounds;
use crate::stack::Stack::{Gvisor, Qemu, Runc, Turnstile, Vfio};
use crate::summary::Summary;

/// The smallest crowd of Liu et al.
const MIN_CROWD: u16 = 10;

pub const CLAIMS: [Claim; 12] = [
    Claim::of_times(
        "gVisor takes longer from start to exit than runc",
        "190 ms against 100",
        |run| run.against([&Gvisor, &Runc], ALONE, is_more),
    ),
    Claim::of_times(
        "Firecracker takes longer from start to exit than QEMU",
        "350 ms, the most of any hypervisor",
        |run| run.against([run.firecracker(), &Qemu], ALONE, is_more),
    ),
    Claim::of_times("Plain passthrough slows a crowd's start", "4.05× none", |run| {
        rows(run, ["plain", "none"], &stage_mean(BLOCK_READ), is_more)
    }),
    Claim::of_times("The four changes shorten the mean start", "0.34× plain", |run| {
        rows(run, ["all", "plain"], &stage_mean(BLOCK_READ), is_less)
    }),
    Claim::of_times("The four changes shorten the p99", "0.25× plain", |run| {
        rows(run, ["all", "plain"], &stage_p99(BLOCK_READ), is_less)
    }),
    Claim::of_times("A start is slower without opening ahead", "2.28× all", |run| {
        // A pool always opens ahead, so both of these rows do without one.
        rows(run, ["but-open", "pool-0"], &stage_mean(BLOCK_READ), is_more)
    })
    .needs("several cores, which contend for VFIO's lock"),
    Claim::of_times("A start is slower with the image mapped", "1.22× all", |run| {
        without(run, "but-image")
    }),
    Claim::of_times("A start is slower without zeroing ahead", "1.64× all", |run| {
        without(run, "but-memory")
    }),
    Claim::of_times("A start is slower without the background probe", "1.74× all", |run| {
        without(run, "but-probe")
    })
    .needs("a device that is slow to set up, and a second core"),
    Claim::of_times("More memory slows a start with a device", "1.22× at 2 GB", |run| {
        let [_, crowds] = crowd::sweeps(run.settings());
        let [least, .., most] = &crowds[..] else { bail!("It takes guests of two sizes.") };
        let [small, large] = [least, most]
            .map(|crowd| run.rounds(&Vfio, &crowd.to_string(), MEAN).map(|it| it.labelled(crowd)));
        Ok(Evidence::ratio(MEAN, &large?, &small?, is_more))
    }),
    Claim::of_times("A virtual function starts sooner than a software network", "0.68×", |run| {
        let [crowds, _] = crowd::sweeps(run.settings());
        let judge = |it: &Crowd| run.against([&Vfio, &Turnstile], [&it.to_string(), MEAN], is_less);
        match crowds.iter().rev().find_map(|it| judge(it).ok()) {
            Some(evidence) => Ok(evidence),
            None => bail!("No crowd has a result on both vfio and turnstile."),
        }
    })
    .needs("a NIC's virtual functions"),
    Claim::of_times(
        "Tasks over a virtual function take no longer",
        "Not compared with software",
        |run| {
            let all = |stack| run.mean(stack, &tasks::NAMES.map(tasks::case_name), MEAN);
            Ok(Evidence::ratio(MEAN, &all(&Vfio)?, &all(&Turnstile)?, |it| !is_more(it)))
        },
    )
    .needs("a NIC's virtual functions"),
];

fn row(run: &Summary<'_>, name: &str, figure: &str) -> Result<Rounds> {
    Ok(run.rounds(&Vfio, &ablation::case_name(name), figure)?.labelled(name))
}

fn rows(
    run: &Summary<'_>,
    names: [&str; 2],
    figure: &str,
    holds: fn(f64) -> bool,
) -> Result<Evidence> {
    let vms = row(run, names[0], VMS)?.spread.low;
    ensure!(vms >= MIN_CROWD.into(), "It takes {MIN_CROWD} VMs at once, and has {vms}.");
    let [one, base] = names.map(|it| row(run, it, figure));
    Ok(Evidence::ratio(&format!("{vms} VMs, {figure}"), &one?, &base?, holds))
}

fn without(run: &Summary<'_>, row: &str) -> Result<Evidence> {
    rows(run, [row, "all"], &stage_mean(BLOCK_READ), is_more)
}

pub fn findings(run: &Summary<'_>) -> Vec<String> {
    let mut findings = Vec::new();
    let alone = run.ranking(ALONE[0], ALONE[1]);
    if !alone.is_empty() {
        findings.push(format!("Alone, {}. {}.", ALONE[1], alone.iter().join("; ")));
    }
    findings.extend(
        [&stage_mean(BLOCK_READ), CPU_WITH_REFILL].map(|it| removal(run, it)).into_iter().flatten(),
    );
    findings
}

/// How much of what plain passthrough adds to `figure` the four changes remove.
fn removal(run: &Summary<'_>, figure: &str) -> Option<String> {
    let [none, plain, all] = ["none", "plain", "all"].map(|it| row(run, it, figure).ok());
    let [none, plain, all] = [none?, plain?, all?];
    let vms = row(run, "all", VMS).ok()?.spread.median;
    let figures = format!("Ablation with {vms} VMs, {figure}. {none}; {plain}; {all}.");
    if plain.spread.low <= none.spread.high {
        return Some(format!("{figures} Plain passthrough adds nothing beyond the spread."));
    }
    let added = plain.combine(&none, |plain, none| plain - none)?;
    let removed = plain.combine(&all, |plain, all| plain - all)?;
    let percent = removed.combine(&added, |removed, added| 100.0 * removed / added)?;
    Some(format!(
        "{figures} Of what plain passthrough adds, the four changes remove {} percent.",
        percent.spread.with_range()
    ))
}

pub fn charts(run: &Summary<'_>) -> Vec<Chart> {
    let [by_count, by_memory] = crowd::sweeps(run.settings());
    let tasks =
        tasks::NAMES.map(|it| (it.into(), Panel::of_stacks(run, &tasks::case_name(it), MEAN)));
    let timeline = ablation::NAMES.map(|row| {
        let bar =
            |it| Some(Bar::of(it, run.spread(&Vfio, &ablation::case_name(row), &stage_mean(it))?));
        (row.into(), Panel::Bars(STAGES.into_iter().filter_map(bar).collect()))
    });
    vec![
        distribution(run),
        sweep(run, "By the number that start at once", &by_count, |it| it.count.into()),
        sweep(run, "By each guest's MiB of memory", &by_memory, |it| it.memory_mib as f64),
        Chart::new("FastIOV's timeline and ablation", "Seconds until each stage is done", timeline)
            .on_one_scale(),
        Chart::new("Short tasks", "Seconds from the start until each is done", tasks),
    ]
}

fn distribution(run: &Summary<'_>) -> Chart {
    let line = |stack| {
        let rounds = run.rounds(stack, ALONE[0], ALONE[1]);
        let times = sorted(rounds.iter().flat_map(|it| it.values().values().copied()));
        let count = times.len() as f64;
        times
            .into_iter()
            .zip(1..)
            .map(|(time, rank)| (time, f64::from(100 * rank) / count))
            .collect()
    };
    let lines = Panel::Lines(run.stacks().into_iter().map(line).collect());
    let panels = [(format!("% of the runs, against {}", ALONE[1]), lines)];
    Chart::new("Alone", "The distribution of whole runs", panels).with_legend(&run.stacks())
}

fn sweep(run: &Summary<'_>, title: &str, crowds: &[Crowd], x: fn(&Crowd) -> f64) -> Chart {
    let panels = [MEAN, P99, MEMORY].map(|figure| {
        let point = |stack, it: &Crowd| Some((x(it), run.median(stack, &it.to_string(), figure)?));
        let line = |stack| crowds.iter().filter_map(|it| point(stack, it)).collect();
        (figure.into(), Panel::Lines(run.stacks().into_iter().map(line).collect()))
    });
    Chart::new(title, "Until each runs its script", panels).with_legend(&run.stacks())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::on_hardware;

    #[test]
    fn the_share_that_is_removed_is_worked_out_in_each_round() {
        let sentence = |plain: [f64; 2]| {
            let mut results = on_hardware();
            results.add_rounds(&Vfio, ["startup", "ablation all", VMS], &[16.0]);
            for (name, values) in [("none", [10.0, 10.0]), ("plain", plain), ("all", [11.0, 12.0])]
            {
                let figure = ["startup", &ablation::case_name(name), CPU_WITH_REFILL];
                results.add_rounds(&Vfio, figure, &values);
            }
            findings(&super::super::EXPERIMENT.summary(&results)).concat()
        };
        assert!(sentence([20.0, 20.0]).ends_with("remove 85.0 (80.0 to 90.0) percent."));
        assert!(sentence([9.0, 20.0]).ends_with("adds nothing beyond the spread."));
    }
}
