//! `malloc` and `mmap`, after Fu, Dong and Hwang.

mod growth;

use std::time::Instant;

use anyhow::{Context, Result};
use growth::Shape;
use itertools::Itertools;
use turnstile_harness::undo::Undo;

use crate::chart::{Chart, Panel};
use crate::claim::{Claim, Evidence, is_less, is_more};
use crate::experiment::{Case, Experiment};
use crate::probe::EPT_VIOLATION;
use crate::results::{Measurement, Skip, point};
use crate::sandbox::Task;
use crate::settings::{Settings, Size};
use crate::stack::Stack::{self, Gvisor, Host, Runc};
use crate::summary::Summary;
use crate::trial::{Trial, read_figures};

const SIZES: &str = "sizes";
const GROWTH: &str = "growth";
const FIRST_TOUCH: &str = "first touch";
const SEARCHES: &str = "searches";

const PRIVATE: &str = "mmap private, ns";
const ANONYMOUS: &str = "mmap anonymous, ns";
const VIOLATIONS: &str = "EPT violations a page";
const SEARCH_NAMES: [&str; 3] = ["linear search", "gap tree", "vm-allocator"];

/// What each kind of guest memory adds to the name of its case, and its flags.
const BACKINGS: [(&str, &[&str]); 3] = [
    (", small pages", &["--huge-pages", "off"]),
    (", prefaulted", &["--prefault"]),
    (", small pages, prefaulted", &["--huge-pages", "off", "--prefault"]),
];

pub const EXPERIMENT: Experiment = Experiment {
    name: "mmap",
    title: "malloc and mmap, by size and by the number of mappings",
    paper: "Fu, Dong and Hwang, “Improving gVisor Memory Subsystem Performance”",
    method: "Each figure is the median trial's time a call, with nothing freed while the clock runs. The \
             full size has the paper's 12 trials, of which 2 only warm up, and 2 s of warm-up in each. \
             Mappings of a file are all of its first page, so they cannot merge, and their count is \
             checked. The searches run on the host, past ranges that have a small gap after each.",
    cases,
    findings,
    charts,
    claims: &[
        Claim::of_times(
            "gVisor's malloc is far slower than runc's where it maps",
            "In a chart",
            |run| run.against([&Gvisor, &Runc], [SIZES, &point("malloc, ns", 128)], |it| it > 2.0),
        ),
        Claim::of_times("gVisor's anonymous mmap slows down past 64 KiB", "In a chart", |run| {
            in_gvisor(run, [(ANONYMOUS, 1024), (ANONYMOUS, 64)], is_more)
        }),
        Claim::of_times("gVisor maps a file faster than anonymous memory", "Slightly", |run| {
            in_gvisor(run, [(PRIVATE, 4), (ANONYMOUS, 4)], is_less)
        }),
        Claim::of_times(
            "Anonymous mmap does not slow with the count, in gVisor",
            "Constant",
            |run| grows(run, &Gvisor, [GROWTH, ANONYMOUS], Shape::Constant),
        ),
        Claim::of_times(
            "A file's mmap does not slow with the count, under runc",
            "Constant",
            |run| grows(run, &Runc, [GROWTH, PRIVATE], Shape::Constant),
        ),
        Claim::of_times(
            "A file's mmap does not slow with the count in gVisor, which has the tree",
            "Close to constant",
            |run| grows(run, &Gvisor, [GROWTH, PRIVATE], Shape::Constant),
        ),
        Claim::of_times("The search that gVisor had is linear", "O(n)", |run| {
            grows(run, &Host, [SEARCHES, &search(SEARCH_NAMES[0])], Shape::Linear)
        }),
        Claim::of_times(
            "With each node's largest gap the search is logarithmic",
            "O(log n)",
            |run| grows(run, &Host, [SEARCHES, &search(SEARCH_NAMES[1])], Shape::Logarithmic),
        ),
    ],
    ..Experiment::DEFAULT
};

fn cases(settings: &Settings) -> Vec<Case> {
    let rounds = settings.rounds_or(2);
    let mut cases = vec![
        Case::new(SIZES, rounds, by_size),
        // The limit on mappings in such a runtime's guest is out of reach.
        Case::new(GROWTH, rounds, by_count).only(|it| !matches!(it, Stack::Containerd(_))),
        Case::new(SEARCHES, rounds, |it| time_searches(it.size())).only(|it| *it == Host),
        Case::new(FIRST_TOUCH, rounds, |it| touch(it, &[])).only(|it| !matches!(it, Host | Runc)),
    ];
    cases.extend(BACKINGS.map(|(name, flags)| {
        let case = Case::new(format!("{FIRST_TOUCH}{name}"), rounds, move |it| touch(it, flags));
        case.only(|it| *it == Stack::Turnstile)
    }));
    cases
}

fn counts(size: Size) -> &'static [u32] {
    size.of(
        &[100, 300, 1000],
        &[1000, 5000, 10_000, 25_000],
        &[5000, 10_000, 25_000, 100_000, 200_000, 300_000, 400_000, 500_000],
    )
}

/// Trials, and milliseconds of warm-up in each.
fn trials(size: Size) -> &'static str {
    size.of("2 0", "4 1", "12 2000")
}

fn by_size(trial: &mut Trial<'_>) -> Result<Measurement> {
    let calls_and_touched_mib = trial.size().of("10 1", "100 4", "25000 512");
    let script = format!("workloads sizes {} {calls_and_touched_mib}", trials(trial.size()));
    read_figures(&trial.run(&Task { memory_mib: 1024, ..Task::new(script) })?)
}

fn by_count(trial: &mut Trial<'_>) -> Result<Measurement> {
    let size = trial.size();
    let counts = counts(size);
    let limit = u64::from(counts[counts.len() - 1]) + 10_000;
    let calls = size.of(20, 500, 1000);
    let mut script =
        format!("workloads growth {} {calls} {}", trials(size), counts.iter().join(" "));
    let mut _restore = None;
    if trial.stack().is_vm() {
        script = format!("sysctl -qw vm.max_map_count={limit} && {script}");
    } else {
        let raised = Undo::raise("/proc/sys/vm/max_map_count", limit);
        _restore = raised.context(Skip("so many mappings take root".into()))?;
    }
    read_figures(&trial.run(&Task { memory_mib: 1024, ..Task::new(script) })?)
}

fn touch(trial: &mut Trial<'_>, flags: &[&str]) -> Result<Measurement> {
    let pages = trial.size().of(4096, 16_384, 65_536);
    let (_, seen) =
        trial.watch(&Task { flags, ..Task::new(format!("workloads touch {pages}")) })?;
    let mut measurement = Measurement::default();
    seen.add_to(&mut measurement);
    Ok(measurement.with(VIOLATIONS, seen.exits_for(EPT_VIOLATION) / f64::from(pages)))
}

fn time_searches(size: Size) -> Result<Measurement> {
    let mut measurement = Measurement::default();
    for mut space in turnstile_ranges::all(u64::MAX / 2) {
        let mut taken = 0;
        for count in counts(size).iter().copied().map(u64::from) {
            turnstile_ranges::fragment(&mut *space, std::mem::replace(&mut taken, count)..count);
            let start = Instant::now();
            let mut done = 0.0;
            while start.elapsed().as_millis() < size.of(10, 20, 500) {
                for _ in 0..8 {
                    turnstile_ranges::search(&mut *space).context("no room")?;
                }
                done += 8.0;
            }
            let time = start.elapsed().as_secs_f64() * 1e9 / done;
            measurement.add(point(&search(space.name()), count), time);
        }
    }
    Ok(measurement)
}

fn search(name: &str) -> String {
    format!("{name}, ns")
}

/// Compares two of gVisor's calls, each given by its curve and its KiB.
fn in_gvisor(
    run: &Summary<'_>,
    calls: [(&str, u32); 2],
    holds: fn(f64) -> bool,
) -> Result<Evidence> {
    let [one, base] = calls.map(|(curve, kib)| {
        let rounds = run.rounds(&Gvisor, SIZES, &point(curve, kib));
        rounds.map(|it| it.labelled(format!("{curve} at {kib} KiB")))
    });
    Ok(Evidence::ratio("gvisor", &one?, &base?, holds))
}

fn grows(
    run: &Summary<'_>,
    stack: &Stack,
    [case, curve]: [&str; 2],
    shape: Shape,
) -> Result<Evidence> {
    growth::evidence(curve, &run.points(stack, case, curve), shape)
}

fn findings(run: &Summary<'_>) -> Vec<String> {
    let stacks =
        run.stacks().into_iter().map(|it| grows(run, it, [GROWTH, PRIVATE], Shape::Linear));
    let searches =
        SEARCH_NAMES.map(|name| grows(run, &Host, [SEARCHES, &search(name)], Shape::Linear));
    let sentence = |it: Evidence| {
        let linear = it.holds.values().filter(|it| **it).count();
        format!("{} The growth is linear in {linear} of {} rounds.", it.text, it.holds.len())
    };
    stacks.chain(searches).flatten().map(sentence).collect()
}

fn charts(run: &Summary<'_>) -> Vec<Chart> {
    let searches = SEARCH_NAMES.map(|it| run.curve(&Host, SEARCHES, &search(it)));
    let backings = [("", &[][..])].into_iter().chain(BACKINGS).map(|(name, _)| {
        let case = format!("{FIRST_TOUCH}{name}");
        let bars = Panel::of_stacks(run, &case, VIOLATIONS);
        (case, bars)
    });
    vec![
        Chart::of_curves(run, SIZES, "By size", "KiB"),
        Chart::of_curves(run, GROWTH, "By the number of mappings", "mappings"),
        Chart::new(
            "Three searches for free space",
            "Against the number of ranges",
            [("a search, ns".into(), Panel::Lines(searches.into()))],
        )
        .with_legend(&SEARCH_NAMES),
        Chart::new("The first touch of a page", VIOLATIONS, backings).on_one_scale(),
    ]
}
