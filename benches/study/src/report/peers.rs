//! How Turnstile compares with each peer, over all the figures of a study.

use itertools::Itertools;

use crate::stack::Stack;
use crate::summary::{Summary, split_point};

pub fn findings(summary: &Summary<'_>) -> Vec<String> {
    let peers = summary.stacks().into_iter().filter(|it| it.is_peer());
    peers.filter_map(|peer| against(summary, peer)).collect()
}

fn against(summary: &Summary<'_>, peer: &Stack) -> Option<String> {
    let mut ahead = 0;
    let mut level = 0;
    let mut behind = Vec::new();
    for case in summary.cases() {
        for figure in summary.figures(case) {
            let (name, _) = split_point(figure);
            let Some(more_is_better) = is_more_better(name) else { continue };
            let spreads = [&Stack::Turnstile, peer].map(|it| summary.spread(it, case, figure));
            let [Some(ours), Some(theirs)] = spreads else { continue };
            if !ours.differs_from(theirs) {
                level += 1;
            } else if (ours.median > theirs.median) == more_is_better {
                ahead += 1;
            } else {
                behind.push(format!("{name} in {case}"));
            }
        }
    }
    let count = behind.len();
    if ahead + level + count == 0 {
        return None;
    }
    let names =
        if count > 0 { format!(": {}", behind.iter().unique().join("; ")) } else { String::new() };
    Some(format!(
        "Against {peer}, turnstile is ahead in {ahead} figures, level in {level} and behind in {count}{names}."
    ))
}

/// Goes by the figure's unit.
fn is_more_better(figure: &str) -> Option<bool> {
    let is_cost = [", ns", ", µs", ", ms", ", s", ", MiB"].iter().any(|it| figure.ends_with(it));
    if figure.ends_with("/s") || is_cost { Some(!is_cost) } else { None }
}
