//! fio's jobs, and its reports in JSON.

use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// A job on one file, which is written as fio's flags.
pub struct Job<'a> {
    pub file: &'a str,
    /// fio's name for it, such as `randread`.
    pub operation: &'a str,
    pub block_kib: u32,
    pub engine: &'a str,
    pub depth: u16,
    pub direct: bool,
    /// How long to go on. With `None`, the job goes through the file once.
    pub millis: Option<u64>,
}

impl fmt::Display for Job<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, operation, block_kib, engine, depth, direct, millis } = self;
        write!(
            formatter,
            "--name=job --output-format=json --filename={file} --rw={operation} --bs={block_kib}k \
             --ioengine={engine} --iodepth={depth} --direct={}",
            u8::from(*direct)
        )?;
        if let Some(millis) = millis {
            write!(formatter, " --time_based --runtime={millis}ms")?;
        }
        Ok(())
    }
}

/// What a job has read, or else written.
pub struct Report {
    pub bytes: u64,
    pub requests: u64,
    pub runtime_ms: u64,
    percentiles: Value,
}

impl Report {
    /// The report of the first job.
    pub fn parse(output: &str) -> Result<Self> {
        Self::parse_all(output)?.into_iter().next().context("fio ran no job")
    }

    /// A report for each job. fio may print notes around the JSON.
    pub fn parse_all(output: &str) -> Result<Vec<Self>> {
        let json = &output[output.find('{').context("fio gave no report")?..];
        let mut values = serde_json::Deserializer::from_str(json).into_iter::<Value>();
        let report = values.next().context("fio gave no report")??;
        report["jobs"].as_array().context("fio ran no job")?.iter().map(Self::of_job).collect()
    }

    fn of_job(job: &Value) -> Result<Self> {
        let error = i32::try_from(job["error"].as_i64().unwrap_or(0))?;
        ensure!(error == 0, "fio: {}", io::Error::from_raw_os_error(error));
        let side = &job[if job["read"]["io_bytes"].as_u64() > Some(0) { "read" } else { "write" }];
        let number = |key| side[key].as_u64().filter(|it| *it > 0).context("fio did no I/O");
        Ok(Self {
            bytes: number("io_bytes")?,
            requests: number("total_ios")?,
            runtime_ms: number("runtime")?,
            percentiles: side["lat_ns"]["percentile"].clone(),
        })
    }

    pub fn mib(&self) -> f64 {
        self.bytes as f64 / f64::from(1 << 20)
    }

    pub fn per_second(&self, amount: u64) -> f64 {
        amount as f64 * 1e3 / self.runtime_ms as f64
    }

    /// A percentile that the job was asked for, with `--lat_percentiles`.
    pub fn latency_ns(&self, percentile: f64) -> Result<f64> {
        self.percentiles[format!("{percentile:.6}")].as_f64().context("fio timed no request")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_found_amid_other_output_and_an_error_is_no_result() {
        let text = r#"note{"jobs":[{"error":0,"write":{"io_bytes":8192,"total_ios":2,"runtime":5,
            "lat_ns":{"percentile":{"50.000000":7,"99.900000":9}}}}]} more"#;
        let report = Report::parse(text).unwrap();
        assert_eq!((report.bytes, report.requests, report.runtime_ms), (8192, 2, 5));
        assert_eq!(report.latency_ns(99.9).unwrap(), 9.0);
        assert!(Report::parse(&text.replace("8192", "0")).is_err());
        let failed = text.replace(r#""error":0"#, r#""error":28"#);
        assert!(Report::parse(&failed).err().unwrap().to_string().contains("No space"));
    }
}
