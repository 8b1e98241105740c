//! The latency and the bandwidth of memory.

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::chart::Chart;
use crate::claim::{Claim, Evidence, is_less, is_level, is_more};
use crate::experiment::{Case, Experiment};
use crate::results::Measurement;
use crate::rounds::Rounds;
use crate::sandbox::Task;
use crate::stack::Stack::{self, *};
use crate::summary::Summary;
use crate::trial::{Trial, read_figures};

const CASE: &str = "memory";
const LATENCY: &str = "latency, ns";
const WITH_HUGE_PAGES: &str = "latency with huge pages, ns";
const CACHES: &str = "a real processor's caches and TLB";
const COPY: &str = "copy, MB/s";
/// Port and memory-mapped I/O are the exits that KVM may hand to a VMM.
const TO_THE_VMM: &str = "I/O exits a million accesses";

pub const EXPERIMENT: Experiment = Experiment {
    name: "memory",
    title: "The latency and the bandwidth of memory",
    method: "Each access waits for the last, along a random cycle through all cache lines. “With huge \
             pages” is what the program asks of its own kernel. Behind a guest, turnstile has huge \
             pages and firecracker-like has none; both use vm-memory, as Firecracker does.",
    cases: |settings| vec![Case::new(CASE, settings.rounds_or(10), measure)],
    findings,
    charts: |run| {
        vec![Chart::of_curves(run, CASE, "Random access", "KiB in use"), Chart::of_case(run, CASE)]
    },
    claims: &[
        Claim::of_times("A container's memory is as quick as the host's", "In a chart", |run| {
            against_host(run, &Runc, is_level)
        })
        .needs(CACHES),
        Claim::of_times("Firecracker's memory has a higher latency", "The outlier", |run| {
            against_host(run, run.firecracker(), is_more)
        })
        .needs(CACHES),
        Claim::of_counts(
            "vm-memory, in Firecracker's own process, slows the guest's accesses",
            "Suspected",
            |run| {
                let exits = run.rounds(run.firecracker(), CASE, TO_THE_VMM)?;
                // At 10 µs an exit, fewer would add under 1 ns to an access.
                Ok(Evidence::value(TO_THE_VMM, &exits, |it| it >= 100.0))
            },
        ),
        Claim::of_times("Huge pages cut the latency of large buffers", "About 30% lower", |run| {
            let huge = largest_set(run, &Host, WITH_HUGE_PAGES)?.with("with huge pages");
            Ok(Evidence::ratio(LATENCY, &huge, &largest_set(run, &Host, LATENCY)?, is_less))
        })
        .needs(CACHES),
        Claim::of_times("Firecracker copies more slowly than the host", "In a chart", |run| {
            run.against([run.firecracker(), &Host], [CASE, COPY], is_less)
        })
        .needs(CACHES),
    ],
    ..Experiment::DEFAULT
};

fn measure(trial: &mut Trial<'_>) -> Result<Measurement> {
    let (bytes, accesses, copies) =
        trial.size().of((1 << 18, 100_000, 2), (1 << 24, 200_000, 8), (1 << 26, 20_000_000, 100));
    let chased = 10 * accesses;
    let script = format!(
        "workloads latency {bytes} {accesses} && workloads copy {bytes} {copies} && \
         workloads chase {bytes} {chased}"
    );
    let (output, seen) = trial.watch(&Task::new(script))?;
    let mut measurement = read_figures(&output)?;
    seen.add_to(&mut measurement);
    let exits = seen.exits_for("io") + seen.exits_for("ept_misconfig");
    Ok(measurement.with(TO_THE_VMM, exits * 1e6 / f64::from(chased)))
}

/// The figure of `curve` for the largest working set.
fn largest_set(run: &Summary<'_>, stack: &Stack, curve: &str) -> Result<Rounds> {
    let last = run.points(stack, CASE, curve).pop();
    Ok(last.with_context(|| format!("The stack {stack} has no result."))?.1)
}

fn against_host(run: &Summary<'_>, stack: &Stack, holds: fn(f64) -> bool) -> Result<Evidence> {
    let [one, base] = [stack, &Host].map(|it| largest_set(run, it, LATENCY));
    Ok(Evidence::ratio(LATENCY, &one?, &base?, holds))
}

fn findings(run: &Summary<'_>) -> Vec<String> {
    let stacks = run.stacks().into_iter();
    let latencies = stacks.filter_map(|it| largest_set(run, it, LATENCY).ok()).join("; ");
    if latencies.is_empty() {
        return Vec::new();
    }
    vec![format!("An access to the largest working set, in ns. {latencies}.")]
}
