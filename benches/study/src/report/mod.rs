//! The report: one HTML file that needs no other, and runs no script.

mod peers;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use turnstile_harness::stats::{Spread, figure};

use crate::claim::{Judgement, Verdict};
use crate::experiment::Experiment;
use crate::progress::say;
use crate::results::{self, Results};
use crate::settings::MIN_ROUNDS;
use crate::stack::Stack;
use crate::summary::Summary;
use crate::{csv_table, experiments};

/// What is written beside the results.
pub const FILES: [&str; 2] = ["results.csv", "report.html"];

const UNRECORDED: &str = "not recorded";

/// Writes the table and the report of the run in `dir` anew.
pub fn rewrite_report(dir: &Path) -> Result<()> {
    write(&Results::load(&dir.join(results::FILE))?, dir)
}

pub fn write(results: &Results, dir: &Path) -> Result<()> {
    let [table, report] = FILES.map(|name| dir.join(name));
    results::replace(&table, &csv_table::csv(results)?)?;
    results::replace(&report, html(results)?.as_bytes())?;
    say(format!("the report is {}", report.display()));
    Ok(())
}

fn html(results: &Results) -> Result<String> {
    let studies: Vec<_> = experiments::chosen(&results.settings).collect();
    let title = if let [only] = &studies[..] { only.title } else { "Secure container runtimes" };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                (circumstances(results))
                @if studies.len() > 1 {
                    nav { @for it in &studies { a href={ "#" (it.name) } { (it.name) } " " } }
                }
                @for experiment in &studies {
                    section id=(experiment.name) {
                        @if studies.len() > 1 { h2 { (experiment.title) } }
                        (study(experiment, &experiment.summary(results))?)
                    }
                }
                (gaps(results))
                (notes(results)?)
            }
        }
    };
    Ok(page.into_string())
}

/// What a reader must know before any figure.
fn circumstances(results: &Results) -> Markup {
    let commit = results.build.as_ref().and_then(|it| it.commit.as_deref());
    html! {
        div #host {
            p { (results.host.sentence()) }
            p {
                "Started: " (results.started.as_deref().unwrap_or(UNRECORDED)) ". "
                "Turnstile's commit: " (commit.unwrap_or(UNRECORDED)) ". "
                "Transparent huge pages: " (results.host.huge_pages.as_deref().unwrap_or(UNRECORDED)) ". "
                "Size: " (results.settings.size) "."
            }
            @match results.caveat() {
                Some(caveat) => p.caveat { "† Do not cite these figures: " (caveat) "." },
                None => p { "Turnstile is a release build, with its sandbox." },
            }
            @for warning in &results.warnings { p { (warning) } }
        }
    }
}

/// What follows every figure of a run that has a caveat.
fn mark(results: &Results) -> Markup {
    html! { @if let Some(caveat) = results.caveat() { span.caveat title=(caveat) { "†" } } }
}

fn study(experiment: &Experiment, summary: &Summary<'_>) -> Result<Markup> {
    let results = summary.results;
    let findings = (experiment.findings)(summary).into_iter().chain(peers::findings(summary));
    let charts = (experiment.charts)(summary).into_iter().filter(|it| !it.panels.is_empty());
    let note = html! {
        (results.host.clock())
        @if let Some(caveat) = results.caveat() { ", " span.caveat { "† " (caveat) } }
    };
    Ok(html! {
        ul {
            li { (coverage(experiment, summary)) }
            @if results.host.instruction_clock && summary.stacks().contains(&&Stack::Vfio) {
                li {
                    "The device of vfio is the emulator's. Its own work is not counted, and the clock \
                    follows real time while the processor waits for it, so do not rank vfio by its times."
                }
            }
            @for finding in findings { li { (finding) (mark(results)) } }
        }
        (claims(experiment, summary))
        @for chart in charts { (chart.draw(&note)?) }
        (cases(summary))
        h3 { "Method" }
        p { "After " cite { (experiment.paper) } ". " (experiment.method) }
    })
}

fn coverage(experiment: &Experiment, summary: &Summary<'_>) -> String {
    let measured = || summary.trials().filter(|it| it.outcome.measurement().is_some());
    let cases = experiment.chosen_cases(summary.settings());
    let mut missing = experiment.jobs(&cases, summary.results);
    missing.retain(|(job, _)| measured().all(|it| it.job != *job));
    let done = measured().count();
    let planned = done + missing.len();
    let present = summary.stacks().len();
    let all = experiment.chosen_stacks(summary.settings()).len();
    format!(
        "{done} of {planned} trials have a result, on {present} of {all} stacks. A figure is the \
         median of its rounds, with their range in brackets."
    )
}

fn claims(experiment: &Experiment, summary: &Summary<'_>) -> Markup {
    html! {
        h3 { "The paper's claims" }
        table.claims {
            thead { tr { th { "Claim" } th { "Paper" } th { "This run" } th { "Verdict" } } }
            @for claim in experiment.claims {
                @let Judgement { found, verdict, reason } = experiment.judge(claim, summary);
                tr {
                    th { (claim.text) }
                    td data-head="Paper" { (claim.paper) }
                    td data-head="This run" { (found) (mark(summary.results)) }
                    td {
                        @match verdict {
                            Verdict::Holds => b.holds { "Holds." },
                            Verdict::Differs => b.differs { "Differs." },
                            Verdict::Unjudged => b.unjudged { "Cannot be judged here." },
                        }
                        " " (reason)
                    }
                }
            }
        }
    }
}

fn cases(summary: &Summary<'_>) -> Markup {
    let show = |Spread { median, low, high, count, .. }| {
        html! {
            (figure(median)) (mark(summary.results))
            @if count > 1 { small { (figure(low)) "–" (figure(high)) } }
        }
    };
    let stacks = summary.stacks();
    html! {
        h3 { "Every figure" }
        @for case in summary.cases() {
            details {
                summary { (case) }
                div.wide { table {
                    tr { th {} @for stack in &stacks { th { (stack) } } }
                    @for name in summary.figures(case) {
                        tr {
                            th { (name) }
                            @for stack in &stacks { td { @if let Some(it) = summary.spread(stack, case, name) { (show(it)) } } }
                        }
                    }
                } }
                (commands(summary, case))
            }
        }
    }
}

/// What the first trial of `case` ran.
fn commands(summary: &Summary<'_>, case: &str) -> Markup {
    let mut trials = summary.trials().filter(|it| it.job.case == case);
    let first = trials.find_map(|it| Some((&it.job.stack, it.outcome.measurement()?)));
    html! {
        @if let Some((stack, measurement)) = first {
            @for command in &measurement.commands { pre { "# On " (stack) "\n" (command) } }
        }
    }
}

fn gaps(results: &Results) -> Markup {
    let mut reasons = BTreeMap::new();
    for (job, why) in results.trials.iter().filter_map(|it| Some((&it.job, it.outcome.reason()?))) {
        reasons
            .entry((&job.study, &job.stack, why))
            .and_modify(|(_, more)| *more += 1)
            .or_insert((job, 0));
    }
    html! {
        @if !results.unavailable.is_empty() || !reasons.is_empty() {
            h2 { "What is missing" }
            dl {
                @for (name, why) in &results.unavailable { dt { (name) } dd { (why) } }
                @for ((.., why), (job, more)) in &reasons {
                    dt { (job) @if *more > 0 { ", and " (more) " more" } } dd { (why) }
                }
            }
        }
    }
}

fn notes(results: &Results) -> Result<Markup> {
    Ok(html! {
        h2 { "How to read this" }
        p {
            "A bar or a point is the median, and a whisker spans the rounds. Each round tests a claim \
            by itself, and a difference under 5% counts as none. A verdict takes " (MIN_ROUNDS) " rounds, \
            of which nine in ten agree. Counts are judged on any host, and times on hardware or on the \
            instruction clock. Times that depend on caches, cores or a drive are judged only on hardware."
        }
        dl {
            @for (name, version) in &results.versions { dt { (name) } dd { (version) } }
            dt { "settings" } dd { (serde_json::to_string(&results.settings)?) }
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::results::{Build, sample};

    #[test]
    fn names_and_reasons_stay_text_in_the_charts_too() {
        let mut results = sample();
        let mut measured = results.trials[0].clone();
        measured.job.stack = results.settings.stacks[2].clone();
        results.trials.push(measured);
        let page = super::html(&results).unwrap();
        assert!(!page.contains("<script") && !page.contains("<b>"));
        let mut charts = page.split("<svg").skip(1).map(|it| it.split("</svg>").next().unwrap());
        assert!(charts.any(|chart| chart.contains("&lt;b&gt;")));
        assert!(
            page.contains("blk: 500 at 5000, and 9,000 at 100000. The growth is linear in 1 of 1")
        );
    }

    #[test]
    fn a_debug_build_is_marked_on_every_figure_and_a_release_on_none() {
        let mut results = sample();
        results.build = Some(Build { commit: Some("abc123".into()), debug: false });
        let page = super::html(&results).unwrap();
        assert!(!page.contains('†') && page.contains("abc123"));
        results.build = Some(Build { commit: None, debug: true });
        let page = super::html(&results).unwrap();
        for (start, end) in
            [("<figure>", "</figure>"), ("\"This run\">", "</td>"), ("<td>25.2", "</td>")]
        {
            let parts: Vec<_> =
                page.split(start).skip(1).filter_map(|it| it.split(end).next()).collect();
            assert!(!parts.is_empty() && parts.iter().all(|it| it.contains('†')), "{start}");
        }
    }
}
