//! Lays readings out as lines of text. A figure that the host cannot count is a dash.

use std::cmp::Reverse;

use turnstile::Stats;
use turnstile::stats::Traffic;

use super::watcher::Reading;
use crate::units::{bytes, grouped, largest_first, time};

const BAR_WIDTH: u64 = 24;
const DETAIL_ROWS: usize = 6;

pub struct Column {
    pub title: &'static str,
    width: usize,
    value: fn(&Stats) -> Option<u64>,
    show: fn(u64) -> String,
}

pub const DEFAULT_SORT: usize = 1;

pub const COLUMNS: [Column; 6] = [
    Column { title: "CPU%", width: 6, value: cpu_percent, show: grouped },
    Column { title: "EXITS/s", width: 11, value: exit_rate, show: grouped },
    Column { title: "EPT/s", width: 9, value: ept_violation_rate, show: grouped },
    Column { title: "REQ/s", width: 11, value: request_rate, show: grouped },
    Column { title: "READ/s", width: 10, value: read_rate, show: bytes },
    Column { title: "WRITE/s", width: 10, value: write_rate, show: bytes },
];

fn rate(span: &Stats, count: u64) -> u64 {
    let elapsed = u128::from(span.elapsed_ns.max(1));
    ((u128::from(count) * 1_000_000_000 + elapsed / 2) / elapsed).try_into().unwrap_or(u64::MAX)
}

fn percent(span: &Stats, nanos: u64) -> u64 {
    (rate(span, nanos) + 5_000_000) / 10_000_000
}

fn cpu_percent(span: &Stats) -> Option<u64> {
    Some(percent(span, span.threads.as_ref()?.iter().map(|thread| thread.total_ns).sum()))
}

fn exit_rate(span: &Stats) -> Option<u64> {
    Some(rate(span, span.exits.total?))
}

fn ept_violation_rate(span: &Stats) -> Option<u64> {
    if let Some(violations) = &span.ept_violations {
        return Some(rate(span, violations.total));
    }
    if !span.host.runs_linux() {
        return None;
    }
    // The faults that KVM emulates are on MMIO, and on some processors include every doorbell.
    let kvm = span.kvm.as_ref()?;
    Some(rate(span, kvm.get("pf_taken")?.saturating_sub(*kvm.get("pf_emulate")?)))
}

fn request_rate(span: &Stats) -> Option<u64> {
    let mut on_shares: u64 = 0;
    for share in &span.shares {
        on_shares = on_shares.saturating_add(share.total()?.count);
    }
    Some(io_rate(span, |traffic| traffic.requests)?.saturating_add(rate(span, on_shares)))
}

fn read_rate(span: &Stats) -> Option<u64> {
    io_rate(span, |traffic| traffic.bytes_read)
}

fn write_rate(span: &Stats) -> Option<u64> {
    io_rate(span, |traffic| traffic.bytes_written)
}

fn io_rate(span: &Stats, count: fn(&Traffic) -> u64) -> Option<u64> {
    Some(rate(span, span.devices.iter().map(|device| count(&device.total)).sum()))
}

pub fn sort(readings: &mut [Reading], column: usize) {
    let value = |reading: &Reading| (COLUMNS[column].value)(&reading.span.as_ref()?.1);
    readings.sort_by_key(|reading| (Reverse(value(reading)), reading.id.clone()));
}

/// The titles, and then a line for each VM.
pub fn overview(readings: &[Reading]) -> Vec<String> {
    let id_width = readings.iter().map(|reading| reading.id.len()).max().unwrap_or(0).max(12);
    let line = |id: &str, cell: &dyn Fn(&Column) -> String| {
        let cells = COLUMNS.iter().map(|column| format!("{:>1$}", cell(column), column.width));
        format!("{id:<id_width$}{}", cells.collect::<String>())
    };
    let mut lines = vec![line("ID", &|column| column.title.into())];
    lines.extend(readings.iter().map(|Reading { id, span }| match span {
        Some((_, span)) => line(id, &|column| (column.value)(span).map_or("-".into(), column.show)),
        None => format!("{id:<id_width$}  does not answer"),
    }));
    if readings.is_empty() {
        lines.push("No VM of yours is running.".into());
    }
    lines
}

/// Where one VM's exits, requests and CPU time go.
pub fn details(reading: &Reading) -> Vec<String> {
    let Some((uptime, span)) = &reading.span else { return Vec::new() };
    let host = if span.host.emulated { ", on an emulated host" } else { "" };
    let cpus = span.vcpus.len();
    let memory = bytes(span.memory_bytes);
    let uptime = time(*uptime);
    let mut lines =
        vec![String::new(), format!("{}: {cpus} vCPU, {memory}, up {uptime}{host}", reading.id)];

    lines.push(match span.unavailable.get("exits.by_reason") {
        Some(reason) => format!("Exits a second that reach Turnstile; no others, since {reason}"),
        None => "Exits a second".into(),
    });
    let total = span.exits.total.unwrap_or(0);
    let reasons = largest_first(span.exits.by_reason.as_ref().unwrap_or(&span.exits.to_vmm));
    for (reason, count) in reasons.into_iter().take(DETAIL_ROWS) {
        lines.push(row(reason, &grouped(rate(span, count)), &bar(count, total)));
    }
    if let Some(violations) = span.ept_violations.as_ref().filter(|violations| violations.total > 0)
    {
        lines.push("EPT violations a second".into());
        for (region, count) in largest_first(&violations.by_region) {
            lines.push(row(region, &grouped(rate(span, count)), &bar(count, violations.total)));
        }
    }

    if !span.devices.is_empty() || !span.shares.is_empty() {
        lines.push("Requests a second".into());
    }
    for device in &span.devices {
        let total = &device.total;
        let costs = total.exits_per_request.zip(total.latency.bound_ns(99));
        let note = costs.map_or(String::new(), |(exits, tail)| {
            format!("{exits:.2} exits each, 99% under {}", time(tail))
        });
        lines.push(row(&device.id, &grouped(rate(span, total.requests)), &note));
    }
    for share in &span.shares {
        let requests = share.total().map_or("-".into(), |total| grouped(rate(span, total.count)));
        lines.push(row(&share.id, &requests, &share.tag));
    }

    let mut threads = span.threads.clone().unwrap_or_default();
    threads.sort_by_key(|thread| Reverse(thread.total_ns));
    lines.push("CPU".into());
    for thread in threads.iter().take(DETAIL_ROWS) {
        let busy = format!("{}%", percent(span, thread.total_ns));
        lines.push(row(&thread.name, &busy, &bar(thread.total_ns, span.elapsed_ns)));
    }
    lines
}

fn row(name: &str, value: &str, note: &str) -> String {
    format!("  {name:<22}{value:>11}  {note}").trim_end().into()
}

fn bar(part: u64, whole: u64) -> String {
    let filled = part.saturating_mul(BAR_WIDTH).saturating_add(whole / 2) / whole.max(1);
    let cells: String = (0..BAR_WIDTH).map(|cell| if cell < filled { '|' } else { ' ' }).collect();
    format!("[{cells}]")
}
