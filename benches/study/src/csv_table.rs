//! `results.csv`: a row for each figure and count of each trial.

use anyhow::Result;

use crate::results::{Outcome, Record, Results};

const HEADINGS: &str =
    "emulated_host,size,study,stack,version,case,round,kind,name,value,clock,caveat";

pub fn csv(results: &Results) -> Result<Vec<u8>> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(HEADINGS.split(','))?;
    let run = [results.host.emulated.to_string(), results.settings.size.to_string()];
    let marks = [results.host.clock(), results.caveat().unwrap_or_default()].map(String::from);
    for Record { job, outcome } in &results.trials {
        let stack = job.stack.to_string();
        let version = results.versions.get(&stack).cloned().unwrap_or_default();
        let trial = [job.study.clone(), stack, version, job.case.clone()].map(as_text);
        for (kind, name, value) in rows(outcome) {
            let rest = [job.round.to_string(), kind.into(), as_text(name.into()), value];
            table.write_record(run.iter().chain(&trial).chain(&rest).chain(&marks))?;
        }
    }
    let settings = serde_json::to_value(&results.settings)?;
    for (name, value) in settings.as_object().into_iter().flatten() {
        let rest = ["", "", "", "", "", "setting", name, &value.to_string()].map(String::from);
        table.write_record(run.iter().chain(&rest).chain(&marks))?;
    }
    Ok(table.into_inner()?)
}

fn rows(outcome: &Outcome) -> Vec<(&str, &str, String)> {
    match outcome {
        Outcome::Measured(it) => {
            let figures = it.figures.iter().map(|(name, it)| ("figure", &**name, it.to_string()));
            let counts = it.counts.iter().map(|(name, it)| ("count", &**name, it.to_string()));
            figures.chain(counts).collect()
        }
        Outcome::Skipped(why) => vec![("skipped", why, String::new())],
        Outcome::Failed(why) => vec![("failed", why, String::new())],
    }
}

/// A spreadsheet takes what starts so for a formula.
fn as_text(cell: String) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_reasons_stay_text() {
        let bytes = csv(&crate::results::sample()).unwrap();
        let mut table = csv::Reader::from_reader(&bytes[..]);
        let rows: Vec<std::collections::HashMap<String, String>> =
            table.deserialize().map(Result::unwrap).collect();
        assert_eq!((&*rows[4]["name"], &*rows[4]["value"]), ("exits: ept_violation", "4096"));
        assert_eq!(
            (&*rows[4]["clock"], &*rows[4]["caveat"]),
            ("emulated time", "unrecorded build")
        );
        assert!(rows.iter().any(|it| it["kind"] == "setting" && it["name"] == "file_io"));
        let failed = rows.iter().rfind(|it| it["kind"] == "failed").unwrap();
        assert_eq!(
            (&*failed["stack"], &*failed["name"]),
            ("containerd:<b>\",kata", "'=1+1\n<script>")
        );
    }
}
