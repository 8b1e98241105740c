//! The report: one HTML file that needs no other, and runs no script.

mod peers;

use std::collections::BTreeMap;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use turnstile_harness::stats::{Spread, figure};

use crate::experiment::Experiment;
use crate::experiments;
use crate::results::Results;
use crate::summary::Summary;

pub fn html(results: &Results) -> Result<String> {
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
                p #host { (results.host.sentence()) }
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

fn study(experiment: &Experiment, summary: &Summary<'_>) -> Result<Markup> {
    let findings = (experiment.findings)(summary).into_iter().chain(peers::findings(summary));
    let charts = (experiment.charts)(summary).into_iter().filter(|it| !it.panels.is_empty());
    Ok(html! {
        ul { @for finding in findings { li { (finding) } } li { (coverage(experiment, summary)) } }
        (claims(experiment, summary))
        @for chart in charts { (chart.draw()?) }
        (cases(summary))
        h3 { "Method" }
        p { "After " cite { (experiment.paper) } ". " (experiment.method) }
    })
}

fn coverage(experiment: &Experiment, summary: &Summary<'_>) -> String {
    let done = summary.trials().filter(|it| it.outcome.measurement().is_some()).count();
    let planned =
        experiment.jobs(&experiment.chosen_cases(summary.settings()), summary.results).len();
    let present = summary.stacks().len();
    let all = experiment.chosen_stacks(summary.settings()).len();
    format!("{done} of {planned} trials have a result, on {present} of {all} stacks.")
}

fn claims(experiment: &Experiment, summary: &Summary<'_>) -> Markup {
    html! {
        h3 { "The paper's claims" }
        table.claims {
            thead { tr { th { "Claim" } th { "Paper" } th { "This run" } th { "Verdict" } } }
            @for claim in experiment.claims {
                @let (found, verdict) = claim.judge(summary);
                tr {
                    td { (claim.text) }
                    td data-head="Paper" { (claim.paper) }
                    td data-head="This run" { (found) }
                    td class=(verdict.split(' ').next().unwrap_or_default()) { (verdict) }
                }
            }
        }
    }
}

fn cases(summary: &Summary<'_>) -> Markup {
    let show = |Spread { median, low, high, count, .. }| {
        html! { (figure(median)) @if count > 1 { small { (figure(low)) "–" (figure(high)) } } }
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
            }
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
            "A bar or a point is the median, and a whisker spans the rounds. Where the real Firecracker or \
            Kata has not run, its look-alike stands in. A difference under 5% counts as none. Claims about \
            times are judged only on hardware, and from two rounds on."
        }
        dl {
            @for (name, version) in &results.versions { dt { (name) } dd { (version) } }
            dt { "settings" } dd { (serde_json::to_string(&results.settings)?) }
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::results::sample;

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
        assert!(page.contains("On blk, the search for a free range is linear"));
    }
}
