//! A trial's figures, from what fio and the probes have counted.

use super::cell::{Cell, Side};
use crate::experiments::fio::Io;
use crate::probe::rules::HANDLING_EPT;
use crate::probe::{EPT_VIOLATION, Seen};
use crate::results::{Counts, Measurement};
use crate::stack::Stack;
use crate::summary::{Summary, mean};

pub const CPU: &str = "CPU, % of one";
pub const EXITS: &str = "exits a MiB";
pub const SYSTEM_CALLS: &str = "system calls a MiB";
/// A page is first touched once, however often a quick stack goes through the file. So these two are
/// for each MiB of the file that fio has reached.
pub const EPT_VIOLATIONS: &str = "EPT violations a MiB reached";
pub const EPT_SAMPLES: &str = "samples in handling EPT a MiB reached";

/// The name of the figure for one state of [`CPU`], or one reason of [`EXITS`].
pub fn part(whole: &str, name: &str) -> String {
    format!("{whole}: {name}")
}

/// The name of the figure for a category of a profile.
pub fn share(category: &str) -> String {
    format!("{category}, %")
}

pub fn of_io(io: &Io, seen: &Seen, file_mib: f64) -> Measurement {
    let mut measurement = io.measurement();
    seen.add_to(&mut measurement);
    let mut add_parts = |whole, counts: &Counts, divisor: f64| {
        measurement.add(whole, counts.values().sum::<u64>() as f64 / divisor);
        counts
            .iter()
            .for_each(|(name, it)| measurement.add(part(whole, name), *it as f64 / divisor));
    };
    add_parts(CPU, &seen.cpu_ms, seen.elapsed_ms as f64 / 100.0);
    seen.exits.iter().for_each(|exits| add_parts(EXITS, exits, io.mib()));
    // A processor that waits for I/O is free for other work.
    let busy_ms: u64 = seen.cpu_ms.iter().filter(|(it, _)| *it != "iowait").map(|(_, ms)| ms).sum();
    measurement
        .with("CPU seconds a GiB", busy_ms as f64 / 1e3 / (io.mib() / 1024.0))
        .with(EPT_VIOLATIONS, seen.exits_for(EPT_VIOLATION) / io.mib().min(file_mib))
        .with(SYSTEM_CALLS, seen.system_calls.map_or(f64::NAN, |it| it as f64 / io.mib()))
}

pub fn of_profile(io: &Io, samples: &Counts, file_mib: f64) -> Measurement {
    let (mut measurement, total) = (Measurement::default(), samples.values().sum::<u64>() as f64);
    measurement.add_counts("samples", samples);
    samples.iter().for_each(|(name, it)| measurement.add(share(name), 100.0 * *it as f64 / total));
    let handling_ept = samples.get(HANDLING_EPT).copied().unwrap_or(0) as f64;
    measurement.with(EPT_SAMPLES, handling_ept / io.mib().min(file_mib))
}

impl Summary<'_> {
    /// Of the cells' medians, if the stack has them all.
    pub(super) fn mean(&self, stack: &Stack, cells: &[Cell], figure: &str) -> Option<f64> {
        mean(cells.iter().map(|cell| self.median(stack, &cell.to_string(), figure)))
    }

    pub(super) fn share(&self, stack: &Stack, cell: Cell, category: &str) -> Option<f64> {
        self.median(stack, &cell.profile(Side::Host), &share(category))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_from_the_counts_and_none_from_what_was_not_counted() {
        // It has been through the file twice.
        let io =
            Io { bytes: 32 << 20, requests: 8192, runtime_ms: 1000, latency_ns: Counts::new() };
        let seen = Seen {
            elapsed_ms: 1000,
            cpu_ms: [("iowait".into(), 250), ("guest".into(), 750)].into(),
            exits: Some([(EPT_VIOLATION.into(), 4096)].into()),
            system_calls: None,
        };
        let figures = of_io(&io, &seen, 16.0).figures;
        let names = ["IOPS", EPT_VIOLATIONS, EXITS, CPU, "CPU seconds a GiB"];
        assert_eq!(names.map(|it| figures[it]), [8192.0, 256.0, 128.0, 100.0, 24.0]);
        assert!(!figures.contains_key(SYSTEM_CALLS));
    }
}
