//! Decides whether a run may go on from an earlier one's results.

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::Value;

use crate::results::Results;
use crate::settings::Settings;

/// Only the number of rounds may change. The error completes "it holds a study …".
pub fn check_settings(earlier: &Settings, now: &Settings) -> Result<()> {
    let now = Settings { rounds: earlier.rounds, ..now.clone() };
    let Some(Difference { key, earlier, now }) = difference(earlier, &now)? else { return Ok(()) };
    let setting = match key.as_str() {
        "studies" => "the studies".into(),
        "cases" | "crowds" | "devices" => format!("--{}", key.trim_end_matches('s')),
        _ => format!("--{}", key.replace('_', "-")),
    };
    bail!("with {setting} {earlier}, where this run has {now}")
}

/// Takes over the trials that `earlier` has completed. The others are tried again.
pub fn take_over(earlier: Results, results: &mut Results) -> Result<()> {
    let other_host = difference(&earlier.host, &results.host)?;
    if let Some(Difference { key, earlier, now }) =
        other_host.or(difference(&earlier.build, &results.build)?)
    {
        bail!("whose `{key}` is {earlier}, where this run has {now}");
    }
    for (name, version) in earlier.versions {
        let now = results.versions.entry(name.clone()).or_insert(version.clone());
        if *now != version {
            bail!("whose {name} is {version}, where this run has {now}");
        }
    }
    results.started = earlier.started;
    results.warnings.retain(|it| !earlier.warnings.contains(it));
    results.warnings.extend(earlier.warnings);
    results.trials = earlier.trials;
    results.trials.retain(|trial| trial.outcome.measurement().is_some());
    Ok(())
}

struct Difference {
    key: String,
    earlier: Value,
    now: Value,
}

fn difference<T: Serialize>(earlier: &T, now: &T) -> Result<Option<Difference>> {
    Ok(first_difference("build", &serde_json::to_value(earlier)?, &serde_json::to_value(now)?))
}

fn first_difference(key: &str, earlier: &Value, now: &Value) -> Option<Difference> {
    if let (Value::Object(fields), Value::Object(_)) = (earlier, now) {
        // The size sets the defaults of other settings, so it is the one to name.
        let mut keys = fields.keys().filter(|it| *it == "size").chain(fields.keys());
        return keys.find_map(|key| first_difference(key, &earlier[key], &now[key]));
    }
    if earlier == now {
        return None;
    }
    Some(Difference { key: key.into(), earlier: earlier.clone(), now: now.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::sample;
    use crate::settings::Size;

    #[test]
    fn rounds_can_be_added_and_any_other_change_is_named() {
        let earlier = sample().settings;
        let after = |change: fn(&mut Settings)| {
            let mut now = earlier.clone();
            change(&mut now);
            check_settings(&earlier, &now).map_err(|it| it.to_string())
        };
        assert_eq!(after(|it| it.rounds = Some(9)), Ok(()));
        assert_eq!(
            after(|it| it.file_io.file_mib = 64).unwrap_err(),
            "with --file-mib 16, where this run has 64"
        );
        assert!(after(|it| it.cases.push("x".into())).unwrap_err().contains("--case []"));
        let resize = |it: &mut Settings| (it.size, it.file_io.file_mib) = (Size::Full, 1024);
        assert!(after(resize).unwrap_err().contains("--size \"quick\""));
    }

    #[test]
    fn only_what_was_measured_on_the_same_host_is_taken_over() {
        let mut results = sample();
        take_over(sample(), &mut results).unwrap();
        assert_eq!(results.trials.len(), 5);
        results.host.huge_pages = Some("never".into());
        assert_eq!(
            take_over(sample(), &mut results).unwrap_err().to_string(),
            "whose `huge_pages` is null, where this run has \"never\""
        );
    }
}
