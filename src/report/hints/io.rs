//! The requests to devices and shares that a job could do without, or need not wait for.

use turnstile::Stats;
use turnstile::stats::{Device, Latency, Operation, Share};

use super::costs::{Costs, Hint, fraction};
use crate::args::VmArgs;
use crate::units::{bytes, grouped};

const MIB: u64 = 1 << 20;

/// Fewer flushes than this are not worth a hint, however slow the host's disk is.
const MIN_FLUSHES: u64 = 100;

/// With more data than this for each flush, the time goes to the data, and fewer flushes save little.
const MAX_BYTES_PER_FLUSH: u64 = MIB;

/// Starting a few programs from a share takes hundreds of lookups.
const MIN_UNCACHED_REQUESTS: u64 = 1000;

/// Below this the estimate of the working set rests on too few samples.
const MIN_REREAD_BYTES: u64 = 32 * MIB;

/// How much Linux reads at once into its page cache.
const READAHEAD_BYTES: u64 = 128 << 10;

/// The size of memory that is advised is a multiple of this.
const MEMORY_STEP_MIB: u64 = 64;

/// The reads of one disk or share.
struct Reads<'a> {
    source: &'a str,
    bytes: u64,
    working_set_bytes: u64,
    latency: &'a Latency,
}

pub fn hints(stats: &Stats, args: &VmArgs, costs: &Costs) -> Vec<Hint> {
    let mut hints = Vec::new();
    for device in &stats.devices {
        hints.extend(rate_limit(device));
        hints.extend(device_flushes(device, costs));
    }
    for share in &stats.shares {
        hints.extend(share_flushes(share, costs));
        hints.extend(share_cache(share, costs));
    }
    hints.extend(rereads(stats, args, costs));
    hints
}

fn rate_limit(device: &Device) -> Option<Hint> {
    let total = &device.total;
    if total.throttled == 0 {
        return None;
    }
    let options =
        if device.id.starts_with("net") { "pps or bandwidth" } else { "iops or bandwidth" };
    Some(Hint {
        cause: format!(
            "the rate limit of {}, which held {} of {} requests,",
            device.id,
            grouped(total.throttled),
            grouped(total.requests.max(total.throttled))
        ),
        cost_ns: total.throttled_ns,
        advice: format!("raise its {options} option"),
    })
}

fn device_flushes(device: &Device, costs: &Costs) -> Option<Hint> {
    let total = &device.total;
    if !are_many_and_small(total.flushes, total.bytes_written) {
        return None;
    }
    // Flushes are the only requests of pmem.
    let latency = total.latency_by_operation.get("flush").unwrap_or(&total.latency);
    Some(Hint {
        cause: format!("{} flushes of {}", grouped(total.flushes), device.id),
        cost_ns: costs.requests_ns(total.flushes, latency.total_ns),
        advice: "commit fewer, larger transactions, or use a write-ahead log, such as SQLite's \
                 journal_mode=WAL"
            .into(),
    })
}

/// SQLite's WAL is not advised here, because it corrupts a database that the host or another VM opens.
fn share_flushes(share: &Share, costs: &Costs) -> Option<Hint> {
    let mut count: u64 = 0;
    let mut cost_ns: u64 = 0;
    for syncs in ["fsync", "fsyncdir"].iter().filter_map(|name| operation(share, name)) {
        count = count.saturating_add(syncs.count);
        cost_ns = cost_ns.saturating_add(costs.requests_ns(syncs.count, syncs.latency.total_ns));
    }
    if !are_many_and_small(count, share.data.as_ref()?.bytes_written) {
        return None;
    }
    Some(Hint {
        cause: format!("{} flushes of {}", grouped(count), name(share)),
        cost_ns,
        advice: "commit fewer, larger transactions".into(),
    })
}

fn are_many_and_small(flushes: u64, bytes_written: u64) -> bool {
    flushes >= MIN_FLUSHES && bytes_written / flushes <= MAX_BYTES_PER_FLUSH
}

/// Advises `always` over `never` too, since with `auto` a request for the file's attributes takes
/// the place of each read.
fn share_cache(share: &Share, costs: &Costs) -> Option<Hint> {
    let data = share.data.as_ref()?;
    // For each operation, how many requests a guest with a cache would still make.
    let needed: &[_] = match data.cache.as_str() {
        "never" => {
            &[("lookup", 0), ("getattr", 0), ("read", data.working_set_bytes / READAHEAD_BYTES)]
        }
        "auto" => &[("lookup", 0), ("getattr", 0)],
        _ => return None,
    };
    let mut count: u64 = 0;
    let mut cost_ns: u64 = 0;
    for &(name, needed) in needed {
        let Some(served) = operation(share, name) else { continue };
        let spared = served.count.saturating_sub(served.errors).saturating_sub(needed);
        let served_ns = fraction(served.latency.total_ns, spared, served.count);
        count = count.saturating_add(spared);
        cost_ns = cost_ns.saturating_add(costs.requests_ns(spared, served_ns));
    }
    if count < MIN_UNCACHED_REQUESTS {
        return None;
    }
    Some(Hint {
        cause: format!("{} requests to {} for cache={}", grouped(count), name(share), data.cache),
        cost_ns,
        advice: "try cache=always, if only this guest changes the directory".into(),
    })
}

/// One hint covers all disks and shares, since their working sets need the memory together.
fn rereads(stats: &Stats, args: &VmArgs, costs: &Costs) -> Option<Hint> {
    if has_memory_to_spare(stats, args) {
        return None;
    }
    let of_disks = stats.devices.iter().filter_map(disk_reads);
    let of_shares = stats.shares.iter().filter_map(|share| share_reads(share, stats.memory_bytes));
    let mut sources = Vec::new();
    let mut bytes_read: u64 = 0;
    let mut working_set_bytes: u64 = 0;
    let mut cost_ns: u64 = 0;
    for reads in of_disks.chain(of_shares) {
        let reread_bytes = reads.bytes.saturating_sub(reads.working_set_bytes);
        // Half as much again is far beyond the error of the estimate.
        if reread_bytes < MIN_REREAD_BYTES.max(reads.working_set_bytes / 2) {
            continue;
        }
        let all_ns = costs.requests_ns(reads.latency.count(), reads.latency.total_ns);
        sources.push(reads.source);
        bytes_read = bytes_read.saturating_add(reads.bytes);
        working_set_bytes = working_set_bytes.saturating_add(reads.working_set_bytes);
        cost_ns = cost_ns.saturating_add(fraction(all_ns, reread_bytes, reads.bytes));
    }
    if sources.is_empty() {
        return None;
    }
    // The guest may need all that it has for other things, and the estimate may be an eighth short.
    let wanted_mib = stats.memory_bytes / MIB + fraction(working_set_bytes, 9, 8 * MIB);
    Some(Hint {
        cause: format!(
            "reading {} of {} again and again, {} in all,",
            bytes(working_set_bytes),
            sources.join(" and "),
            bytes(bytes_read)
        ),
        cost_ns,
        advice: format!(
            "try --memory {}M, so that the guest can cache it",
            wanted_mib.next_multiple_of(MEMORY_STEP_MIB)
        ),
    })
}

/// A guest that has never touched a third of its memory reads again for another reason, such as
/// `O_DIRECT`. A balloon unmaps pages that were touched.
fn has_memory_to_spare(stats: &Stats, args: &VmArgs) -> bool {
    let Some(pages) = stats.pages else { return false };
    let mapped_bytes = (pages.size_4k << 12) + (pages.size_2m << 21) + (pages.size_1g << 30);
    !args.balloon && mapped_bytes < stats.memory_bytes / 3 * 2
}

fn disk_reads(device: &Device) -> Option<Reads<'_>> {
    Some(Reads {
        source: &device.id,
        bytes: device.total.bytes_read,
        working_set_bytes: device.working_set_bytes?,
        latency: device.total.latency_by_operation.get("read")?,
    })
}

/// The reads of a share, unless its cache mode explains why they are repeated.
fn share_reads(share: &Share, memory_bytes: u64) -> Option<Reads<'_>> {
    let data = share.data.as_ref()?;
    match data.cache.as_str() {
        "always" => {}
        "never" => return None,
        // The guest drops a file's pages each time that it opens or locks the file.
        _ if data.working_set_bytes <= memory_bytes / 2 => return None,
        _ => {}
    }
    Some(Reads {
        source: &share.id,
        bytes: data.bytes_read,
        working_set_bytes: data.working_set_bytes,
        latency: &operation(share, "read")?.latency,
    })
}

fn operation<'a>(share: &'a Share, name: &str) -> Option<&'a Operation> {
    share.operations.as_ref()?.get(name)
}

fn name(share: &Share) -> String {
    format!("{} ({})", share.id, share.tag)
}
