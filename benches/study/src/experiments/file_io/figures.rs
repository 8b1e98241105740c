//! A trial's figures, from what fio and the probes have counted.

use anyhow::Result;
use turnstile_harness::fio::Report;

use crate::experiments::fio;
use crate::probe::rules::HANDLING_EPT;
use crate::probe::{EPT_VIOLATION, ProbeResults};
use crate::results::{Counts, Measurement};

pub const CPU: &str = "CPU, % of one";
pub const EXITS: &str = "exits a MiB";
pub const SYSTEM_CALLS: &str = "system calls a MiB";
/// A page is first touched once, however often a quick stack goes through the file. So these two are
/// for each MiB of the file that fio has reached.
pub const EPT_VIOLATIONS: &str = "EPT violations a MiB reached";
pub const EPT_SAMPLES: &str = "samples in handling EPT a MiB reached";
/// Only the first pass meets cold caches.
pub const PASSES: &str = "passes over the file";
pub const SAMPLES: &str = "samples";

/// With fewer samples, a share could be off by more than five points.
const MIN_SAMPLES: f64 = 400.0;

/// The name of the figure for one state of [`CPU`], or one reason of [`EXITS`].
pub fn part(whole: &str, name: &str) -> String {
    format!("{whole}: {name}")
}

/// The name of the figure for a category of a profile.
pub fn share(category: &str) -> String {
    format!("{category}, %")
}

pub fn of_io(io: &Report, seen: &ProbeResults, file_mib: f64) -> Result<Measurement> {
    let mut measurement = fio::measurement(io)?;
    seen.add_to(&mut measurement);
    let mut add_parts = |whole, counts: &Counts, divisor: f64| {
        measurement.add(whole, counts.values().sum::<u64>() as f64 / divisor);
        for (name, count) in counts {
            measurement.add(part(whole, name), *count as f64 / divisor);
        }
    };
    add_parts(CPU, &seen.cpu_ms, seen.elapsed_ms as f64 / 100.0);
    if let Some(exits) = &seen.exits {
        add_parts(EXITS, exits, io.mib());
    }
    // A processor that waits for I/O is free for other work.
    let busy_ms: u64 = seen.cpu_ms.iter().filter(|(it, _)| *it != "iowait").map(|(_, ms)| ms).sum();
    Ok(measurement
        .with(PASSES, io.mib() / file_mib)
        .with("CPU seconds a GiB", busy_ms as f64 / 1e3 / (io.mib() / 1024.0))
        .with(EPT_VIOLATIONS, seen.exits_for(EPT_VIOLATION) / io.mib().min(file_mib))
        .with(SYSTEM_CALLS, seen.system_calls.map_or(f64::NAN, |it| it as f64 / io.mib())))
}

pub fn of_profile(io: &Report, samples: &Counts, file_mib: f64) -> Measurement {
    let mut measurement = Measurement::default();
    let total = samples.values().sum::<u64>() as f64;
    measurement.add_counts(SAMPLES, samples);
    measurement.add(SAMPLES, total);
    if total < MIN_SAMPLES {
        return measurement;
    }
    for (name, count) in samples {
        measurement.add(share(name), 100.0 * *count as f64 / total);
    }
    let handling_ept = samples.get(HANDLING_EPT).copied().unwrap_or(0) as f64;
    measurement.with(EPT_SAMPLES, handling_ept / io.mib().min(file_mib))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_from_the_counts_and_none_from_what_was_not_counted() {
        let seen = ProbeResults {
            elapsed_ms: 1000,
            cpu_ms: [("iowait".into(), 250), ("guest".into(), 750)].into(),
            exits: Some([(EPT_VIOLATION.into(), 4096)].into()),
            system_calls: None,
        };
        // fio has been through the file twice.
        let figures = of_io(&fio::sample(), &seen, 16.0).unwrap().figures;
        assert_eq!(figures["p99.9 latency, µs"], 0.009);
        let names = ["IOPS", EPT_VIOLATIONS, EXITS, CPU, "CPU seconds a GiB"];
        assert_eq!(names.map(|it| figures[it]), [8192.0, 256.0, 128.0, 100.0, 24.0]);
        assert!(!figures.contains_key(SYSTEM_CALLS));
        assert_eq!(figures[PASSES], 2.0);
    }

    #[test]
    fn a_few_samples_give_no_shares() {
        let shares = |count| {
            let samples = [(HANDLING_EPT.into(), count)].into();
            of_profile(&fio::sample(), &samples, 16.0).figures.get(&share(HANDLING_EPT)).copied()
        };
        assert_eq!([84, 400].map(shares), [None, Some(100.0)]);
    }
}
