//! What the report says of start-up.

use turnstile_harness::stats::{figure, sorted};

use super::ablation::{self, stage_mean, stage_p99};
use super::crowd::{self, Crowd, MEAN, MEMORY, P99};
use super::{ALONE, tasks};
use crate::chart::{Bar, Chart, Panel};
use crate::claim::{Claim, Finding, is_less, is_more, times};
use crate::passthrough::{BLOCK_READ, STAGES};
use crate::stack::Stack::{self, Gvisor, Qemu, Runc, Turnstile, Vfio};
use crate::summary::Summary;

pub const CLAIMS: [Claim; 12] = [
    Claim::of_times(
        "gVisor takes longer from start to exit than runc",
        "190 ms against 100",
        |run| run.against([&Gvisor, &Runc], ALONE, is_more),
    ),
    Claim::of_times(
        "Firecracker takes longer than QEMU",
        "350 ms, the most of any hypervisor",
        |run| run.against([run.firecracker(), &Qemu], ALONE, is_more),
    ),
    Claim::of_times("Plain passthrough slows a crowd's start", "4.05× none", |run| {
        rows(run, ["plain", "none"], &stage_mean(BLOCK_READ), is_more)
    }),
    Claim::of_times("The four changes shorten it", "0.34× plain", |run| {
        rows(run, ["all", "plain"], &stage_mean(BLOCK_READ), is_less)
    }),
    Claim::of_times("And its p99", "0.25× plain", |run| {
        rows(run, ["all", "plain"], &stage_p99(BLOCK_READ), is_less)
    }),
    Claim::of_times("It is slower without opening ahead", "2.28× all", |run| {
        without(run, "but-open")
    }),
    Claim::of_times("With the image mapped", "1.22× all", |run| without(run, "but-image")),
    Claim::of_times("Without zeroing ahead", "1.64× all", |run| without(run, "but-memory")),
    Claim::of_times("Without the background probe", "1.74× all", |run| without(run, "but-probe")),
    Claim::of_times("More memory slows a start with a device", "1.22× at 2 GB", |run| {
        let [_, crowds] = crowd::sweeps(run.settings().size);
        let [least, .., most] = &crowds[..] else { return None };
        let [small, large] = [least, most].map(|it| run.median(&Vfio, &it.to_string(), MEAN));
        times(large? / small?, format!("at {} MiB", most.memory_mib), is_more)
    }),
    Claim::of_times("A virtual function starts sooner than a software network", "0.68×", |run| {
        let [crowds, _] = crowd::sweeps(run.settings().size);
        let judge = |it: &Crowd| run.against([&Vfio, &Turnstile], [&it.to_string(), MEAN], is_less);
        crowds.iter().rev().find_map(judge)
    }),
    Claim::of_times("Tasks over one take no longer", "Not compared with software", |run| {
        let all = |stack| run.mean(stack, &tasks::NAMES.map(tasks::case_name), MEAN);
        times(all(&Vfio)? / all(&Turnstile)?, Turnstile, |it| !is_more(it))
    }),
];

fn rows(run: &Summary<'_>, names: [&str; 2], figure: &str, holds: fn(f64) -> bool) -> Finding {
    let [one, base] = names.map(|it| run.median(&Vfio, &ablation::case_name(it), figure));
    times(one? / base?, names[1], holds)
}

fn without(run: &Summary<'_>, row: &str) -> Finding {
    rows(run, [row, "all"], &stage_mean(BLOCK_READ), is_more)
}

pub fn findings(run: &Summary<'_>) -> Vec<String> {
    let time = |it: &Stack| Some(format!("{it} {}", figure(run.median(it, ALONE[0], ALONE[1])?)));
    let times: Vec<_> = run.stacks().into_iter().filter_map(time).collect();
    if times.is_empty() {
        return Vec::new();
    }
    vec![format!("From start to exit, in the median and in ms: {}.", times.join(", "))]
}

pub fn charts(run: &Summary<'_>) -> Vec<Chart> {
    let [by_count, by_memory] = crowd::sweeps(run.settings().size);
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
        let times = sorted(run.values(stack, ALONE[0], ALONE[1]).to_vec());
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
