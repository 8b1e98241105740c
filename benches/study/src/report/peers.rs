//! How Turnstile compares with each peer, over all the figures of a study.

use itertools::Itertools;

use crate::claim::is_level;
use crate::host::Host;
use crate::settings::{MIN_ROUNDS, Size};
use crate::stack::Stack;
use crate::summary::{Summary, split_point};

/// The endings of the names of figures where less is better.
const TIMES: [&str; 4] = [", ns", ", µs", ", ms", ", s"];
const COUNTS: [&str; 4] = [", MiB", "system calls", ", unweighted", ", weighted"];

pub fn findings(summary: &Summary<'_>) -> Vec<String> {
    if summary.settings().size == Size::Tiny {
        return Vec::new();
    }
    let stacks = summary.stacks();
    // Both stacks are Turnstile's defaults.
    let Some(ours) = [Stack::Turnstile, Stack::Blk].into_iter().find(|it| stacks.contains(&it))
    else {
        return Vec::new();
    };
    let peers = stacks.into_iter().filter(|it| it.is_peer());
    peers.filter_map(|peer| against(summary, &ours, peer)).collect()
}

fn against(summary: &Summary<'_>, ours: &Stack, peer: &Stack) -> Option<String> {
    let mut ahead = 0;
    let mut level = 0;
    let mut behind = Vec::new();
    for case in summary.cases() {
        for figure in summary.figures(case) {
            let (curve, _) = split_point(figure);
            let Some(more_is_better) = is_more_better(curve, &summary.results.host) else {
                continue;
            };
            let spreads = [ours, peer].map(|it| summary.spread(it, case, figure));
            let [Some(own), Some(other)] = spreads else { continue };
            if own.count.min(other.count) < MIN_ROUNDS as usize {
                continue;
            }
            let overlaps = own.low <= other.high && other.low <= own.high;
            if overlaps || is_level(own.median / other.median) {
                level += 1;
            } else if (own.median > other.median) == more_is_better {
                ahead += 1;
            } else {
                let [own, other] = [own, other].map(|it| it.with_range());
                behind.push((
                    (case, curve),
                    format!(" In {case}, {figure} is {own} against {other}."),
                ));
            }
        }
    }
    let count = behind.len();
    if ahead + level + count == 0 {
        return None;
    }
    // One point stands for its curve.
    let examples: String = behind.into_iter().unique_by(|it| it.0).map(|it| it.1).collect();
    Some(format!(
        "Against {peer}, {ours} is ahead in {ahead} of the figures below and behind in {count}. \
         In {level} the rounds overlap, or the medians are within 5%.{examples}"
    ))
}

/// Goes by the figure's unit. Times and rates rank nothing in emulated time.
fn is_more_better(figure: &str, host: &Host) -> Option<bool> {
    let ends_in = |units: &[&str]| units.iter().any(|it| figure.ends_with(it));
    let is_rate = figure.ends_with("/s");
    let is_timed = is_rate || ends_in(&TIMES);
    if ends_in(&COUNTS) || is_timed && host.can_judge_times() { Some(is_rate) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiments::file_io::EXPERIMENT;
    use crate::results::{Results, on_hardware};

    fn after(rounds: usize, change: fn(&mut Results)) -> String {
        let mut results = on_hardware();
        for (stack, speed) in [(Stack::Blk, 28.0), (Stack::Firecracker, 41.0)] {
            results.add_rounds(&stack, ["file-io", "write", "MB/s"], &vec![speed; rounds]);
        }
        change(&mut results);
        findings(&EXPERIMENT.summary(&results)).concat()
    }

    #[test]
    fn a_loss_is_shown_with_its_figures() {
        let text = after(5, |_| {});
        assert!(text.contains("behind in 1."), "{text}");
        assert!(
            text.ends_with("MB/s is 28.0 (28.0 to 28.0) against 41.0 (41.0 to 41.0)."),
            "{text}"
        );
    }

    #[test]
    fn few_rounds_a_tiny_size_and_emulated_times_rank_nothing() {
        assert_eq!(after(1, |_| {}), "");
        assert_eq!(after(5, |it| it.settings.size = Size::Tiny), "");
        assert_eq!(after(5, |it| it.host.emulated = true), "");
    }
}
