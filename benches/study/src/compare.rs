//! `turnstile study compare`: what differs between two runs by more than their rounds do.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use itertools::iproduct;
use turnstile_harness::stats::figure;

use crate::experiments::ALL;
use crate::results::Results;
use crate::summary::Summary;

#[derive(Default)]
struct Tally {
    judged: usize,
    changed: usize,
    unjudged: usize,
}

/// The text to print. Each path is a run's directory, or its `results.json`.
pub fn compare(before: &Path, after: &Path) -> Result<String> {
    describe(&Results::load(before)?, &Results::load(after)?)
}

fn describe(before: &Results, after: &Results) -> Result<String> {
    let mut text = circumstances(before, after)?;
    let mut tally = Tally::default();
    for experiment in ALL {
        let [before, after] = [before, after].map(|it| experiment.summary(it));
        text += &unmatched(&before, &after, "earlier")?;
        text += &unmatched(&after, &before, "later")?;
        text += &changes(&before, &after, &mut tally)?;
    }
    let Tally { judged, changed, unjudged } = tally;
    writeln!(text, "{changed} of {judged} figures have changed beyond the noise.")?;
    if unjudged > 0 {
        writeln!(text, "{unjudged} more cannot be judged: that takes two rounds in each run.")?;
    }
    Ok(text)
}

fn circumstances(before: &Results, after: &Results) -> Result<String> {
    let mut text = String::new();
    let [was, is] = [before, after].map(|it| it.host.sentence());
    if was == is {
        writeln!(text, "The clock of both runs: {}.", before.host.clock())?;
    } else {
        writeln!(text, "The hosts differ.\n  {was}\n  {is}")?;
    }
    if let (Some(was), Some(is)) = (&before.host.huge_pages, &after.host.huge_pages)
        && was != is
    {
        writeln!(text, "Transparent huge pages were {was}, and are {is}.")?;
    }
    let [was, is] = [&before.settings, &after.settings].map(|it| {
        let file = &it.file_io;
        format!("size {}, file-io on {} MiB for {} s", it.size, file.file_mib, file.seconds)
    });
    if was != is {
        writeln!(text, "The settings differ: {was}; then {is}.")?;
    }
    if let [Some(was), Some(is)] = [before, after].map(|it| it.build.as_ref()?.commit.as_ref())
        && was != is
    {
        writeln!(text, "Turnstile's commit was {was}, and is {is}.")?;
    }
    for (name, was) in &before.versions {
        if let Some(is) = after.versions.get(name).filter(|is| *is != was) {
            writeln!(text, "{name} was {was}, and is {is}.")?;
        }
    }
    Ok(text)
}

/// Counts the cases that only `run` has.
fn unmatched(run: &Summary<'_>, other: &Summary<'_>, which: &str) -> Result<String> {
    let mut text = String::new();
    for stack in run.stacks() {
        let has = |run: &Summary<'_>, case| {
            run.figures(case).iter().any(|it| run.spread(stack, case, it).is_some())
        };
        let count = run.cases().into_iter().filter(|it| has(run, it) && !has(other, it)).count();
        if count > 0 {
            writeln!(
                text,
                "{}: {stack}: only the {which} run has {count} of its cases.",
                run.study
            )?;
        }
    }
    Ok(text)
}

fn changes(before: &Summary<'_>, after: &Summary<'_>, tally: &mut Tally) -> Result<String> {
    let mut text = String::new();
    let study = before.study;
    let [old_mark, new_mark] = [before, after]
        .map(|run| run.results.caveat().map_or(String::new(), |caveat| format!(" ({caveat})")));
    for (stack, case) in iproduct!(before.stacks(), before.cases()) {
        for name in before.figures(case) {
            match [before, after].map(|it| it.spread(stack, case, name)) {
                [Some(was), Some(is)] if was.count > 1 && is.count > 1 => {
                    tally.judged += 1;
                    if was.differs_from(is) {
                        tally.changed += 1;
                        let [was, is] = [was, is].map(|it| figure(it.median));
                        writeln!(
                            text,
                            "{study}: {stack}, {case}: {name}: {was}{old_mark} -> {is}{new_mark}"
                        )?;
                    }
                }
                [Some(_), Some(_)] => tally.unjudged += 1,
                _ => {}
            }
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Build, Outcome, sample};

    #[test]
    fn another_commit_is_named() {
        let [before, after] = ["abc", "def"].map(|commit| {
            let mut results = sample();
            results.build = Some(Build { commit: Some(commit.into()), debug: false });
            results
        });
        assert!(describe(&before, &after).unwrap().contains("commit was abc, and is def.\n"));
    }

    #[test]
    fn a_change_is_told_from_noise_and_one_round_is_not_judged() {
        let mut after = sample();
        for trial in &mut after.trials[..3] {
            if let Outcome::Measured(it) = &mut trial.outcome {
                it.add("IOPS", it.figures["IOPS"] + 1000.0);
                it.add("p99 latency, µs", 50.0);
            }
        }
        assert_eq!(
            describe(&sample(), &after).unwrap(),
            "The clock of both runs: emulated time.\n\
             file-io: firecracker-like, write 4 KiB: p99 latency, µs: 2.00 (unrecorded build) -> \
             50.0 (unrecorded build)\n\
             1 of 4 figures have changed beyond the noise.\n\
             14 more cannot be judged: that takes two rounds in each run.\n"
        );
        after.trials.remove(2);
        assert!(describe(&sample(), &after).unwrap().contains("\nfile-io: blk: only the earlier"));
    }
}
