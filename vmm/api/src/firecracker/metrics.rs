//! Lines of metrics: those of Firecracker's keys that Turnstile counts, and all of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};
use turnstile_vmm::Stats;
use turnstile_vmm::stats::{Device, Traffic};

use super::config::{Config, each};

/// Counts by group and key. A key with a dot in it names a member of an inner object.
type Counts = BTreeMap<String, BTreeMap<&'static str, u64>>;

pub struct Sink {
    file: File,
    /// The totals so far. As in Firecracker, a line has only what was added since the last.
    reported: Counts,
}

impl Sink {
    pub fn new(file: File) -> Self {
        Self { file, reported: Counts::new() }
    }

    pub fn flush(&mut self, stats: &Stats, config: &Config, start_up: &Value) -> Result<()> {
        let counts = count(stats, config);
        let mut line = json!({
            "utc_timestamp_ms": SystemTime::UNIX_EPOCH.elapsed().as_ref().map_or(0, Duration::as_millis),
            "api_server": start_up,
            "turnstile": stats,
        });
        for (group, keys) in &counts {
            for (key, count) in keys {
                let reported =
                    self.reported.get(group).and_then(|it| it.get(key)).copied().unwrap_or(0);
                let member = match key.split_once('.') {
                    Some((object, key)) => &mut line[group][object][key],
                    None => &mut line[group][key],
                };
                *member = count.saturating_sub(reported).into();
            }
        }
        self.file.write_all(format!("{line}\n").as_bytes())?;
        self.reported = counts;
        Ok(())
    }
}

fn count(stats: &Stats, config: &Config) -> Counts {
    let mut counts = Counts::new();
    let mut add = |groups: &[&str], id: String, keys: fn(&Device) -> Vec<(&'static str, u64)>| {
        for (key, count) in stats.devices.iter().filter(|it| it.id == id).flat_map(keys) {
            for &group in groups {
                *counts.entry(group.into()).or_default().entry(key).or_default() += count;
            }
        }
    };
    for (index, drive) in each(&config.drives).enumerate() {
        add(&["block", &format!("block_{}", drive.drive_id)], format!("disk{index}"), of_disk);
    }
    for (index, interface) in each(&config.network_interfaces).enumerate() {
        add(
            &["net", &format!("net_{}", interface.iface_id)],
            format!("net{index}"),
            of_packet_device,
        );
    }
    add(&["vsock"], "vsock".into(), of_packet_device);
    add(&["entropy"], "rng".into(), |it| vec![("entropy_bytes", it.total.bytes_read)]);
    counts
}

fn of_disk(Device { total, .. }: &Device) -> Vec<(&'static str, u64)> {
    let [reads, writes] = ["read", "write"]
        .map(|name| total.latency_by_operation.get(name).cloned().unwrap_or_default());
    vec![
        ("read_count", reads.count()),
        ("write_count", writes.count()),
        ("read_agg.sum_us", reads.total_ns / 1000),
        ("write_agg.sum_us", writes.total_ns / 1000),
        ("read_bytes", total.bytes_read),
        ("write_bytes", total.bytes_written),
        ("flush_count", total.flushes),
        ("queue_event_count", total.notifications),
        ("execute_fails", total.errors),
        ("rate_limiter_throttled_events", total.throttled),
    ]
}

/// Even queues receive, and odd ones transmit. A last one without its pair is for control.
fn of_packet_device(device: &Device) -> Vec<(&'static str, u64)> {
    let pairs = device.queues.as_chunks::<2>().0;
    let packets = |side: usize| pairs.iter().map(|pair: &[Traffic; 2]| pair[side].requests).sum();
    vec![
        ("rx_bytes_count", device.total.bytes_read),
        ("tx_bytes_count", device.total.bytes_written),
        ("rx_packets_count", packets(0)),
        ("tx_packets_count", packets(1)),
    ]
}
