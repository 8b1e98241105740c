//! The findings that every study has.

use crate::plan;
use crate::settings::without_repeats;
use crate::stack::Stack;
use crate::summary::{Summary, split_point};

pub fn all(summary: &Summary<'_>) -> Vec<String> {
    let peers = summary.stacks().into_iter().filter(|it| it.is_peer());
    peers.filter_map(|peer| against(summary, peer)).chain([coverage(summary)]).collect()
}

fn against(summary: &Summary<'_>, peer: &Stack) -> Option<String> {
    let (mut ahead, mut level, mut behind) = (0, 0, Vec::new());
    for case in summary.cases() {
        for figure in summary.figures(case) {
            let (name, _) = split_point(figure);
            let spreads = [&Stack::Turnstile, peer].map(|it| summary.spread(it, case, figure));
            match (spreads, is_more_better(name)) {
                ([Some(ours), Some(theirs)], Some(_)) if !ours.differs_from(theirs) => level += 1,
                ([Some(ours), Some(theirs)], Some(more))
                    if (ours.median > theirs.median) == more =>
                {
                    ahead += 1
                }
                ([Some(_), Some(_)], Some(_)) => behind.push(format!("{name} in {case}")),
                _ => {}
            }
        }
    }
    let (count, names) = (behind.len(), without_repeats(behind).join("; "));
    let names = if count > 0 { format!(": {names}") } else { names };
    (ahead + level + count > 0).then(|| {
        format!("Against {peer}, turnstile is ahead in {ahead} figures, level in {level} and behind in {count}{names}.")
    })
}

/// By its unit.
fn is_more_better(figure: &str) -> Option<bool> {
    let is_cost = [", ns", ", µs", ", ms", ", s", ", MiB"].iter().any(|it| figure.ends_with(it));
    if figure.ends_with("/s") { Some(true) } else { is_cost.then_some(false) }
}

fn coverage(summary: &Summary<'_>) -> String {
    let (experiment, settings) = (summary.experiment, summary.settings());
    let named = settings.stacks_of(experiment);
    let mut stacks = named.to_vec();
    stacks.retain(|stack| !summary.results.unavailable.contains_key(&stack.to_string()));
    let done = summary.trials().filter(|it| it.outcome.measurement().is_some()).count();
    let planned = plan::jobs(experiment.name, &plan::cases(experiment, settings), &stacks).len();
    let (present, all) = (summary.stacks().len(), named.len());
    format!("{done} of {planned} trials have a result, on {present} of {all} stacks.")
}
