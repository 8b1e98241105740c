//! Lines of metrics: those of Firecracker's keys that Turnstile counts, and all of its own.
//!
//! As in Firecracker, a count is what has been added since the last line.

mod api;
mod devices;
mod output;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
pub use api::{ApiCounts, StartUp};
use output::Output;
use serde_json::{Value, json};
use turnstile_mmds::Store;
use turnstile_vmm::{Stats, Vm};

use super::config::{DeviceName, Metrics};
use super::logger::Log;

/// Counts by key. A key with a dot in it names a member of an inner object.
type Counts = BTreeMap<String, u64>;

pub struct Sink {
    output: Output,
    /// The members that every line has, as the client has asked.
    labels: Value,
    /// The totals at the last line that was written, by the name of their [`Source`].
    reported: BTreeMap<String, Counts>,
    missed_lines: u64,
}

/// All that has counts.
pub struct Sources<'a> {
    pub vm: &'a Vm,
    pub device_ids: &'a BTreeMap<DeviceName, String>,
    pub api: &'a ApiCounts,
    pub metadata: &'a Store,
    pub log: &'a Log,
}

/// The totals of one group.
struct Source {
    group: String,
    /// The group that has the sum over all devices of this one's kind.
    sum: Option<&'static str>,
    totals: Counts,
}

impl Source {
    fn new(group: &str, totals: Counts) -> Self {
        Self { group: group.into(), sum: None, totals }
    }
}

impl Sink {
    /// `id` is the VM's.
    pub fn open(settings: &Metrics, id: &str) -> Result<Self> {
        let mut labels = json!({});
        if settings.emit_id {
            labels["id"] = id.into();
        }
        if let Some(properties) = &settings.properties {
            labels["properties"] = json!(properties);
        }
        let output = Output::open(&settings.metrics_path)?;
        Ok(Self { output, labels, reported: BTreeMap::new(), missed_lines: 0 })
    }

    /// The counts of a line that cannot be written go into the next.
    pub fn flush(&mut self, sources: &Sources<'_>) -> Result<()> {
        let stats = sources.vm.stats();
        let totals = self.collect(sources, &stats)?;
        let mut line = self.labels.clone();
        let now = SystemTime::UNIX_EPOCH.elapsed().as_ref().map_or(0, Duration::as_millis);
        line["utc_timestamp_ms"] = json!(now);
        let StartUp { real_us, cpu_us } = sources.api.start_up;
        line["api_server"] =
            json!({ "process_startup_time_us": real_us, "process_startup_time_cpu_us": cpu_us });
        // A forbidden system call ends the process, so none has been made by any line's time.
        line["seccomp"] = json!({ "num_faults": 0 });
        for (name, id) in sources.device_ids {
            if let DeviceName::Drive(drive_id) = name
                && let Ok(status) = sources.vm.vhost_user_status(id)
            {
                line[format!("vhost_user_block_{drive_id}")] = devices::times_of_server(status);
            }
        }
        line["latencies_us"] = json!(sources.api.latencies);
        for Source { group, sum, totals } in &totals {
            for (key, total) in totals {
                let reported = self.reported.get(group).and_then(|counts| counts.get(key));
                // A device that has been removed and added again counts from 0.
                let added = total.checked_sub(*reported.unwrap_or(&0)).unwrap_or(*total);
                for group in sum.iter().copied().chain([group.as_str()]) {
                    add(&mut line[group], key, added);
                }
            }
        }
        line["turnstile"] = json!(stats);
        self.output.write_line(&format!("{line}\n")).inspect_err(|_| self.missed_lines += 1)?;
        self.reported = totals.into_iter().map(|source| (source.group, source.totals)).collect();
        Ok(())
    }

    fn collect(&self, sources: &Sources<'_>, stats: &Stats) -> Result<Vec<Source>> {
        let mut all = devices::sources(sources, stats);
        for (group, totals) in &sources.api.requests {
            all.push(Source::new(group, totals.clone()));
        }
        all.push(Source::new("mmds", serde_json::from_value(json!(sources.metadata.counters()))?));
        let missed = [
            ("missed_log_count", sources.log.missed_lines()),
            ("missed_metrics_count", self.missed_lines),
        ];
        all.push(Source::new("logger", counts(missed)));
        Ok(all)
    }
}

fn counts<const N: usize>(pairs: [(&str, u64); N]) -> Counts {
    pairs.into_iter().map(|(key, count)| (key.into(), count)).collect()
}

fn add(group: &mut Value, key: &str, count: u64) {
    let member = match key.split_once('.') {
        Some((object, key)) => &mut group[object][key],
        None => &mut group[key],
    };
    *member = member.as_u64().unwrap_or(0).saturating_add(count).into();
}
