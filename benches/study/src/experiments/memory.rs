//! The latency and the bandwidth of memory.

use anyhow::Result;
use turnstile_harness::stats::figure;

use crate::chart::Chart;
use crate::claim::{self, Claim, is_less, is_level, is_more};
use crate::experiment::{Case, Experiment};
use crate::results::Measurement;
use crate::sandbox::Task;
use crate::stack::Stack::{self, *};
use crate::summary::Summary;
use crate::trial::{Trial, read_figures};

const CASE: &str = "memory";
const LATENCY: &str = "latency, ns";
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
            claim::times(last_latency(run, &Runc)? / last_latency(run, &Host)?, Host, is_level)
        }),
        Claim::of_times("Firecracker's has a higher latency", "The outlier", |run| {
            claim::times(
                last_latency(run, run.firecracker())? / last_latency(run, &Host)?,
                Host,
                is_more,
            )
        }),
        Claim::of_counts(
            "The cause is vm-memory, in Firecracker's own process",
            "Suspected",
            |run| {
                let exits = run.median(run.firecracker(), CASE, TO_THE_VMM)?;
                // At 10 µs an exit, fewer would add under 1 ns to an access.
                Some((format!("{} {TO_THE_VMM}", figure(exits)), exits >= 100.0))
            },
        ),
        Claim::of_times("Huge pages cut the latency of large buffers", "About 30% lower", |run| {
            let (_, huge) = *run.curve(&Host, CASE, "latency with huge pages, ns").last()?;
            claim::times(huge / last_latency(run, &Host)?, "small pages", is_less)
        }),
        Claim::of_times("Firecracker copies more slowly than the host", "In a chart", |run| {
            run.against([run.firecracker(), &Host], [CASE, COPY], is_less)
        }),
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

/// The latency in the largest working set.
fn last_latency(run: &Summary<'_>, stack: &Stack) -> Option<f64> {
    run.curve(stack, CASE, LATENCY).last().map(|(_, latency)| *latency)
}

fn findings(run: &Summary<'_>) -> Vec<String> {
    let latency = |stack| last_latency(run, &stack).map(figure);
    let [Some(huge), Some(small)] = [Turnstile, FirecrackerLike].map(latency) else {
        return Vec::new();
    };
    let real = latency(Firecracker).map_or(String::new(), |it| format!(" Firecracker has {it}."));
    vec![format!(
        "With the same vm-memory, an access to the largest working set takes {huge} ns on the host's \
         huge pages and {small} on small ones.{real}"
    )]
}
