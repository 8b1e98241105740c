//! What tuning removes, and who is fastest.

use clap::ValueEnum;
use turnstile_harness::stats::figure;

use super::figures::{EPT_SAMPLES, EPT_VIOLATIONS};
use crate::experiments::fio::BANDWIDTH;
use crate::settings::file_io::{Cell, Operation, Side};
use crate::stack::Stack;
use crate::summary::Summary;

/// Each look-alike, and a tuned path that does its job.
const PAIRS: [(Stack, Stack); 3] = [
    (Stack::FirecrackerLike, Stack::Blk),
    (Stack::KataLike, Stack::FsDax),
    (Stack::KataLike, Stack::Fs),
];

pub fn all(summary: &Summary<'_>) -> Vec<String> {
    let cells = summary.settings().file_io.buffered_cells(Operation::value_variants());
    let removals =
        PAIRS.iter().filter_map(|(untuned, tuned)| removal(summary, &cells, untuned, tuned));
    removals.chain(ranking(summary, &cells)).collect()
}

fn removal(
    summary: &Summary<'_>,
    cells: &[Cell],
    untuned: &Stack,
    tuned: &Stack,
) -> Option<String> {
    let [before, after] = [untuned, tuned].map(|it| summary.mean(it, cells, EPT_VIOLATIONS));
    let before = before.filter(|it| *it > 0.0)?;
    let after = after?;
    let mut text = format!(
        "{tuned} {} of {untuned}'s EPT violations: {} for each MiB of the file, against {}.",
        change(before, after),
        figure(after),
        figure(before)
    );
    let profiled = summary.settings().file_io.profiled_cells();
    let profiles: Vec<_> = profiled.iter().map(|cell| cell.profile(Side::Host)).collect();
    let samples = |stack| summary.mean(stack, &profiles, EPT_SAMPLES);
    if let (Some(before), Some(after)) = (samples(untuned).filter(|it| *it > 0.0), samples(tuned)) {
        let change = change(before, after);
        text += &format!(" By the host's profile, it {change} of the time spent handling EPT.");
    }
    Some(text)
}

fn change(before: f64, after: f64) -> String {
    let verb = if after <= before { "removes" } else { "adds" };
    format!("{verb} {:.1}%", 100.0 * (1.0 - after / before).abs())
}

fn ranking(summary: &Summary<'_>, cells: &[Cell]) -> Option<String> {
    let sandboxes =
        summary.stacks().into_iter().filter(|it| !matches!(it, Stack::Host | Stack::Runc));
    let mut speeds: Vec<_> =
        sandboxes.filter_map(|it| Some((it, summary.mean(it, cells, BANDWIDTH)?))).collect();
    speeds.sort_by(|left, right| left.1.total_cmp(&right.1));
    let [(slowest, low), .., (fastest, high)] = speeds[..] else { return None };
    let kind = if summary.results.host.emulated { "in emulated time, " } else { "" };
    let high = figure(high);
    let low = figure(low);
    Some(format!(
        "Over all buffered cells, {kind}{fastest} is the fastest sandbox at {high} MB/s, and {slowest} the slowest at {low}."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_says_what_tuning_removes() {
        assert_eq!(
            all(&super::super::EXPERIMENT.summary(&crate::results::sample()))[0],
            "blk removes 99.6% of firecracker-like's EPT violations: 1.00 for each MiB of the file, against 256."
        );
    }
}
