//! Runs fio in a sandbox, on the work directory's file.

use anyhow::{Context, Result};
use itertools::Itertools;
use turnstile_harness::fio::{Job, Report};

use crate::results::Measurement;
use crate::trial::{START, STOP};

/// Precedes each report, which is one line.
const RESULT: &str = "@@result";

const PERCENTILES: [f64; 3] = [50.0, 99.0, 99.9];

pub const BANDWIDTH: &str = "MB/s";

/// What a script calls [`crate::work_dir::FILE`].
pub const FILE: &str = "\"$DATA/file\"";

/// fio prints [`START`] and [`STOP`] around its I/O, and each time runs the line that it then reads.
pub fn script(job: &Job<'_>, file_mib: u64, more_flags: &str) -> String {
    // The `#` hides the redirection to a file that fio appends.
    let gate = |mark| format!("'echo {mark} >&2; read -r line; eval \"$line\" #'");
    let flags = [
        format!("{job} --size={file_mib}M {more_flags}"),
        // With libaio, much of the time goes by in the submission.
        "--lat_percentiles=1 --clat_percentiles=0".into(),
        format!("--percentile_list={}", PERCENTILES.iter().join(":")),
        format!("--exec_prerun={} --exec_postrun={}", gate(START), gate(STOP)),
    ];
    // A serial console takes two exits for each space.
    format!("out=$(fio {} | tr -d ' \\n'); echo {RESULT} \"$out\"", flags.join(" "))
}

/// Returns the report, and the output that follows it.
pub fn parse(output: &str) -> Result<(Report, &str)> {
    let (_, text) = output.split_once(RESULT).context("fio gave no report")?;
    let (line, rest) = text.split_once('\n').unwrap_or((text, ""));
    Ok((Report::parse(line)?, rest))
}

/// The name of a figure.
pub fn latency(percentile: f64) -> String {
    format!("p{percentile} latency, µs")
}

pub fn measurement(io: &Report) -> Result<Measurement> {
    let counts = [("bytes", io.bytes), ("requests", io.requests), ("runtime ms", io.runtime_ms)];
    let counts = counts.map(|(name, it)| (name.into(), it)).into();
    let mut measurement = Measurement { counts, ..Measurement::default() }
        .with(BANDWIDTH, io.per_second(io.bytes) / 1e6)
        .with("IOPS", io.per_second(io.requests));
    for percentile in PERCENTILES {
        measurement.add(latency(percentile), io.latency_ns(percentile)? / 1e3);
    }
    Ok(measurement)
}

/// The report of 8,192 writes of 4 KiB in a second, amid other output.
#[cfg(test)]
pub fn sample() -> Report {
    let text = r#"{ @@result note{"jobs":[{"write":{"io_bytes":33554432,"total_ios":8192,"#
        .to_owned()
        + r#""runtime":1000,"lat_ns":{"percentile":{"50.000000":7,"99.000000":8,"99.900000":9}}}}]}"#;
    parse(&text).unwrap().0
}
