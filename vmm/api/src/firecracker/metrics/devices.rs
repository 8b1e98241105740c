//! What the vCPUs and the devices have counted, under Firecracker's keys.

use serde_json::{Value, json};
use turnstile_devices::virtio::{balloon, mem, vhost_user_block};
use turnstile_vmm::stats::{Device, Traffic};
use turnstile_vmm::{Accesses, Stats};

use super::{Counts, Source, Sources, counts};
use crate::firecracker::config::DeviceName;

/// A group whose device the VM lacks is there all the same, with zeroes.
pub(super) fn sources(sources: &Sources<'_>, stats: &Stats) -> Vec<Source> {
    let find = |id: &str| stats.devices.iter().find(|device| device.id == id);
    let none = Traffic::default();
    let total = |id| find(id).map_or(&none, |device| &device.total);
    let mut all = vec![
        Source::new("block", of_disk(&none, [0; 2])),
        Source::new("net", of_interface(&[])),
        Source::new("pmem", of_pmem(&none)),
        Source::new("vsock", of_vsock(find("vsock").map_or(&[], |device| &device.queues))),
        Source::new("entropy", of_entropy(total("rng"))),
    ];
    for (name, id) in sources.device_ids {
        let Some(Device { total, queues, .. }) = find(id) else { continue };
        if let (DeviceName::Drive(drive_id), Ok(status)) = (name, sources.vm.vhost_user_status(id))
        {
            let failures = [
                ("activate_fails", status.activation_failures),
                ("cfg_fails", status.refresh_failures),
            ];
            all.push(Source::new(&format!("vhost_user_block_{drive_id}"), counts(failures)));
            continue;
        }
        let updates = sources.api.updates.get(name).copied().unwrap_or_default();
        let (sum, id, totals) = match name {
            DeviceName::Drive(id) => ("block", id, of_disk(total, updates)),
            DeviceName::Interface(id) => ("net", id, of_interface(queues)),
            DeviceName::Pmem(id) => ("pmem", id, of_pmem(total)),
        };
        all.push(Source { group: format!("{sum}_{id}"), sum: Some(sum), totals });
    }
    // These two cannot be asked once the VM has ended, so its last line lacks them.
    match sources.vm.balloon_status() {
        Err(_) if find("balloon").is_some() => {}
        status => all.push(Source::new("balloon", of_balloon(status.unwrap_or_default().counts))),
    }
    match sources.vm.memory_status() {
        Err(_) if find("memory").is_some() => {}
        status => {
            all.push(Source::new("memory_hotplug", of_memory(status.unwrap_or_default().counts)));
        }
    }
    let interrupts = stats.devices.iter().map(|device| device.total.interrupts).sum();
    all.push(Source::new("interrupts", counts([("triggers", interrupts)])));
    all.push(Source::new("vcpu", of_vcpus(sources.vm.accesses())));
    all
}

/// How long the latest exchange of each kind with a vhost-user server took.
pub(super) fn times_of_server(status: vhost_user_block::Status) -> Value {
    json!({
        "init_time_us": status.handshake_time.as_micros(),
        "activate_time_us": status.activation_time.as_micros(),
        "config_change_time_us": status.refresh_time.as_micros(),
    })
}

fn of_vcpus(accesses: Accesses) -> Counts {
    counts([
        ("exit_io_in", accesses.port_reads),
        ("exit_io_out", accesses.port_writes),
        ("exit_mmio_read", accesses.mmio_reads),
        ("exit_mmio_write", accesses.mmio_writes),
    ])
}

fn of_disk(total: &Traffic, [updates, failed_updates]: [u64; 2]) -> Counts {
    let [reads, writes] = ["read", "write"]
        .map(|name| total.latency_by_operation.get(name).cloned().unwrap_or_default());
    counts([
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
        ("update_count", updates),
        ("update_fails", failed_updates),
    ])
}

/// The sums over the queues that receive and over those that transmit, which take turns. A last
/// queue without its pair is for control.
fn by_direction(queues: &[Traffic], count: fn(&Traffic) -> u64) -> [u64; 2] {
    let pairs = queues.as_chunks::<2>().0;
    [0, 1].map(|side| pairs.iter().map(|pair| count(&pair[side])).sum())
}

fn of_packet_queues(queues: &[Traffic]) -> Counts {
    let [rx_packets, tx_packets] = by_direction(queues, |queue| queue.requests);
    let [rx_events, tx_events] = by_direction(queues, |queue| queue.notifications);
    counts([
        ("rx_bytes_count", queues.iter().map(|queue| queue.bytes_read).sum()),
        ("tx_bytes_count", queues.iter().map(|queue| queue.bytes_written).sum()),
        ("rx_packets_count", rx_packets),
        ("tx_packets_count", tx_packets),
        ("rx_queue_event_count", rx_events),
        ("tx_queue_event_count", tx_events),
    ])
}

fn of_interface(queues: &[Traffic]) -> Counts {
    let [rx_packets, tx_packets] = by_direction(queues, |queue| queue.requests);
    let [rx_fails, tx_fails] = by_direction(queues, |queue| queue.errors);
    let [rx_throttled, tx_throttled] = by_direction(queues, |queue| queue.throttled);
    let mut all = counts([
        ("rx_count", rx_packets),
        ("tx_count", tx_packets),
        ("rx_fails", rx_fails),
        ("tx_fails", tx_fails),
        ("rx_rate_limiter_throttled", rx_throttled),
        ("tx_rate_limiter_throttled", tx_throttled),
    ]);
    all.extend(of_packet_queues(queues));
    all
}

fn of_vsock(queues: &[Traffic]) -> Counts {
    let [rx_fails, tx_fails] = by_direction(queues, |queue| queue.errors);
    let mut all = counts([("rx_queue_event_fails", rx_fails), ("tx_queue_event_fails", tx_fails)]);
    all.extend(of_packet_queues(queues));
    all
}

fn of_pmem(total: &Traffic) -> Counts {
    counts([
        ("queue_event_count", total.notifications),
        ("event_fails", total.errors),
        ("rate_limiter_throttled_events", total.throttled),
    ])
}

fn of_entropy(total: &Traffic) -> Counts {
    counts([
        ("entropy_bytes", total.bytes_read),
        ("entropy_event_count", total.requests),
        ("entropy_event_fails", total.errors),
        ("entropy_rate_limiter_throttled", total.throttled),
    ])
}

fn of_balloon(balloon: balloon::Counts) -> Counts {
    counts([
        ("activate_fails", balloon.activation_failures),
        ("event_fails", balloon.queue_failures),
        ("inflate_count", balloon.inflate.requests),
        ("deflate_count", balloon.deflate.requests),
        ("stats_updates_count", balloon.statistics.requests),
        ("stats_update_fails", balloon.statistics.failures),
        ("free_page_report_count", balloon.reports.requests),
        ("free_page_report_freed", balloon.reports.freed_bytes),
        ("free_page_report_fails", balloon.reports.failures),
        ("free_page_hint_count", balloon.hints.requests),
        ("free_page_hint_freed", balloon.hints.freed_bytes),
        ("free_page_hint_fails", balloon.hints.failures),
    ])
}

fn of_memory(memory: mem::Counts) -> Counts {
    let mut all = counts([
        ("activate_fails", memory.activation_failures),
        ("queue_event_count", memory.requests),
        ("queue_event_fails", memory.malformed),
        ("plug_bytes", memory.plug.bytes),
        ("unplug_bytes", memory.unplug.bytes),
        ("unplug_discard_fails", memory.discard_failures),
    ]);
    let kinds = [
        ("plug", memory.plug),
        ("unplug", memory.unplug),
        ("unplug_all", memory.unplug_all),
        ("state", memory.state),
    ];
    for (name, kind) in kinds {
        all.insert(format!("{name}_count"), kind.requests);
        all.insert(format!("{name}_fails"), kind.failures);
        let micros = kind.total_time.as_micros().try_into().unwrap_or(u64::MAX);
        all.insert(format!("{name}_agg.sum_us"), micros);
    }
    all
}
