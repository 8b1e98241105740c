//! Runs fio on the workshop's file, and reads its report.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::results::{Counts, Measurement};
use crate::trial::{START, STOP};
use crate::workshop::FILE;

/// Before each report, which is one line.
const RESULT: &str = "@@result";

pub const PERCENTILES: [&str; 3] = ["50", "99", "99.9"];

pub struct Io {
    pub bytes: u64,
    pub requests: u64,
    pub runtime_ms: u64,
    /// By percentile, such as `99.9`.
    pub latency_ns: Counts,
}

/// fio prints [`START`] and [`STOP`] around its I/O, and each time runs the line that it then reads.
pub fn script(flags: &str, file_mib: u64) -> String {
    // The `#` hides the redirection to a file that fio appends.
    let gate = |mark| format!("echo {mark} >&2; read -r line; eval \"$line\" #");
    let usual = [
        format!("--name=study --filename=\"$DATA/{FILE}\" --size={file_mib}M"),
        // With libaio, much of the time goes by in the submission.
        "--lat_percentiles=1 --clat_percentiles=0 --output-format=json".into(),
        format!("--percentile_list={}", PERCENTILES.join(":")),
        format!("--exec_prerun='{}' --exec_postrun='{}'", gate(START), gate(STOP)),
    ];
    // A serial console takes two exits for each space.
    format!("out=$(fio {} {flags} | tr -d ' \\n'); echo {RESULT} \"$out\"", usual.join(" "))
}

/// Returns what follows the report too.
pub fn parse(output: &str) -> Result<(Io, &str)> {
    let (_, text) = output.split_once(RESULT).context("fio gave no report")?;
    let (text, rest) = text.split_once('\n').unwrap_or((text, ""));
    let json = &text[text.find('{').context("fio gave no report")?..];
    let report: Value =
        serde_json::Deserializer::from_str(json).into_iter().next().context("no report")??;
    let job = &report["jobs"][0];
    let error = job["error"].as_i64().and_then(|it| i32::try_from(it).ok()).unwrap_or(0);
    ensure!(error == 0, "fio: {}", std::io::Error::from_raw_os_error(error));
    let side = &job[if job["read"]["io_bytes"].as_u64() > Some(0) { "read" } else { "write" }];
    let number = |value: &Value| value.as_u64().filter(|it| *it > 0).context("fio did no I/O");
    let percentile = |name: &str| {
        let key = format!("{:.6}", name.parse::<f64>()?);
        let time = side["lat_ns"]["percentile"][key].as_u64().context("fio timed no request")?;
        Ok((name.into(), time))
    };
    let io = Io {
        bytes: number(&side["io_bytes"])?,
        requests: number(&side["total_ios"])?,
        runtime_ms: number(&side["runtime"])?,
        latency_ns: PERCENTILES.into_iter().map(percentile).collect::<Result<_>>()?,
    };
    Ok((io, rest))
}

pub const BANDWIDTH: &str = "MB/s";

/// The name of a figure.
pub fn latency(percentile: &str) -> String {
    format!("p{percentile} latency, µs")
}

impl Io {
    pub fn mib(&self) -> f64 {
        self.bytes as f64 / f64::from(1 << 20)
    }

    pub fn measurement(&self) -> Measurement {
        let counts =
            [("bytes", self.bytes), ("requests", self.requests), ("runtime ms", self.runtime_ms)];
        let counts = counts.map(|(name, it)| (name.into(), it)).into();
        let seconds = self.runtime_ms as f64 / 1e3;
        let mut measurement = Measurement { counts, ..Measurement::default() }
            .with(BANDWIDTH, self.bytes as f64 / 1e6 / seconds)
            .with("IOPS", self.requests as f64 / seconds);
        for (percentile, ns) in &self.latency_ns {
            measurement.add(latency(percentile), *ns as f64 / 1e3);
        }
        measurement
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_found_amid_other_output_and_an_error_is_no_result() {
        let text = r#"{ @@result note{"jobs":[{"error":0,"write":{"io_bytes":8192,"total_ios":2,"runtime":5,"#.to_owned()
            + r#""lat_ns":{"percentile":{"50.000000":7,"99.000000":8,"99.900000":9}}}}]} more"#;
        let (io, _) = parse(&text).unwrap();
        assert_eq!((io.bytes, io.requests, io.runtime_ms, io.latency_ns["99.9"]), (8192, 2, 5, 9));
        assert!(parse(&text.replace("8192", "0")).is_err());
        let failed = text.replace(r#""error":0"#, r#""error":28"#);
        assert!(parse(&failed).err().unwrap().to_string().contains("No space"));
    }
}
