//! The statistics as a person reads them: the largest costs first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use turnstile::Stats;
use turnstile::stats::{Device, Latency, Pages, Passthrough, Restore, Share};

use crate::units::{bytes, counted, grouped, largest_first, time};

/// Longer lists are cut here. The JSON has them whole.
const ROWS: usize = 8;

#[derive(Default)]
struct Table(String);

pub fn render(stats: &Stats) -> String {
    let mut table = Table::default();
    table.add_exits(stats);
    table.add_memory(stats);
    if let Some(restore) = &stats.restore {
        table.add_restore(restore);
    }
    table.add_balloon(stats);
    let mut devices: Vec<_> = stats.devices.iter().collect();
    devices.sort_by_key(|device| Reverse(device.total.requests));
    for device in devices {
        table.add_device(device);
    }
    for share in &stats.shares {
        table.add_share(share);
    }
    for device in &stats.passthrough {
        table.add_passthrough(device);
    }
    table.add_threads(stats);
    table.add_times(stats);
    table.add_gaps(stats);
    table.0
}

fn total_and_each(total_ns: u64, count: u64) -> String {
    format!("{}, {} each", time(total_ns), time(total_ns / count))
}

/// `99% under 65.5 µs`, if anything was timed.
fn tail(latency: &Latency) -> Option<String> {
    Some(format!("99% under {}", time(latency.bound_ns(99)?)))
}

impl Table {
    fn row(&mut self, name: &str, value: &str, note: &str) {
        self.0 += format!("{name:<26}{value:>14}  {note}").trim_end();
        self.0 += "\n";
    }

    fn add_exits(&mut self, stats: &Stats) {
        let exits = &stats.exits;
        let served = format!("{} reached Turnstile", grouped(exits.to_vmm.values().sum()));
        self.row("VM exits", &exits.total.map_or("?".into(), grouped), &served);
        let mut reasons = largest_first(exits.by_reason.as_ref().unwrap_or(&exits.to_vmm));
        let time_of = |reason: &str| exits.time_ns_by_reason.as_ref()?.get(reason).copied();
        // Waiting in `hlt` is no cost.
        let cost_of = |reason| if reason == "hlt" { None } else { time_of(reason) };
        reasons.sort_by_key(|&(reason, _)| Reverse(cost_of(reason)));
        for &(reason, count) in reasons.iter().take(ROWS) {
            let note = match (time_of(reason), &exits.by_reason) {
                (Some(total), _) => total_and_each(total, count),
                (None, None) => "of those".into(),
                (None, Some(_)) => String::new(),
            };
            self.row(&format!("  {reason}"), &grouped(count), &note);
        }
        if let Some(rest @ [_, ..]) = reasons.get(ROWS..) {
            self.row("  the rest", &grouped(rest.iter().map(|(_, count)| count).sum()), "");
        }
    }

    fn add_memory(&mut self, stats: &Stats) {
        if let Some(violations) = &stats.ept_violations {
            self.row("EPT violations", &grouped(violations.total), "");
            for (region, count) in largest_first(&violations.by_region) {
                self.row(&format!("  {region}"), &grouped(count), "");
            }
        } else if let Some(faults) = stats.kvm.as_ref().and_then(|kvm| kvm.get("pf_taken")) {
            self.row("KVM's page faults", &grouped(*faults), "pf_taken");
        }
        if let Some(pages) = stats.pages {
            let Pages { size_4k, size_2m, size_1g, .. } = pages;
            let note = format!(
                "{} of 4 KiB, {} of 2 MiB, {size_1g} of 1 GiB",
                grouped(size_4k),
                grouped(size_2m)
            );
            self.row("Pages mapped", &grouped(size_4k + size_2m + size_1g), &note);
        }
    }

    /// Each kind of fault comes with what would remove it.
    fn add_restore(&mut self, restore: &Restore) {
        if restore.memory == "copied" {
            return self.row("Restored memory", "copied", "for a share, hugetlb or --prefault");
        }
        let (working_set, remedy) = match restore.working_set.as_str() {
            "mapped" => ("mapped before the guest ran", "outside the working set"),
            "recorded" => ("recorded by this restore", "the next restore maps the first of them"),
            _ => ("none is in the cache", "a working set would map the first of them"),
        };
        self.row(
            "Working set",
            &grouped(restore.working_set_pages),
            &format!("pages, {working_set}"),
        );
        let faulted = restore.read_pages + restore.copied_pages + restore.fresh_pages;
        self.row("Pages faulted in", &grouped(faulted), &format!("{remedy}; --prefault maps all"));
        self.row("  read", &grouped(restore.read_pages), "shared with other clones");
        self.row("  copied on a write", &grouped(restore.copied_pages), "");
        self.row("  fresh", &grouped(restore.fresh_pages), "zeroes in the snapshot");
    }

    fn add_balloon(&mut self, stats: &Stats) {
        let Some(balloon) = &stats.balloon else { return };
        if balloon.target_bytes > 0 || balloon.actual_bytes > 0 {
            let target = format!("of {} asked for", bytes(balloon.target_bytes));
            self.row("Balloon", &bytes(balloon.actual_bytes), &target);
        }
        let Some(guest) = balloon.guest else { return };
        self.row(
            "Guest's memory",
            &guest.total_bytes.map_or("?".into(), bytes),
            "by its own account",
        );
        for (name, figure) in [
            ("  available", guest.available_bytes),
            ("  free", guest.free_bytes),
            ("  caching files", guest.cache_bytes),
        ] {
            if let Some(figure) = figure {
                self.row(name, &bytes(figure), "");
            }
        }
        if let Some(swapped @ 1..) = guest.swapped_out_bytes {
            self.row("  swapped out", &bytes(swapped), "");
        }
        if let Some(kills @ 1..) = guest.oom_kills {
            self.row("  OOM kills", &grouped(kills), "");
        }
    }

    fn add_device(&mut self, device: &Device) {
        let total = &device.total;
        let each =
            total.exits_per_request.map_or(String::new(), |exits| format!("{exits:.3} exits each"));
        self.row(&format!("{} requests", device.id), &grouped(total.requests), &each);
        let Some(median) = total.latency.bound_ns(50) else { return };
        self.add_bytes_read(total.bytes_read, device.working_set_bytes);
        self.row("  data written", &bytes(total.bytes_written), "");
        let interrupts = format!("interrupts: {}", grouped(total.interrupts));
        self.row("  notifications", &grouped(total.notifications), &interrupts);
        self.row("  half took under", &time(median), &tail(&total.latency).unwrap_or_default());
        for (operation, name) in
            [("read", "  reads"), ("write", "  writes"), ("flush", "  flushes")]
        {
            if let Some(latency) = total.latency_by_operation.get(operation)
                && let Some(tail) = tail(latency)
            {
                let times = total_and_each(latency.total_ns, latency.count());
                self.row(name, &grouped(latency.count()), &format!("{times}, {tail}"));
            }
        }
        if total.latency_by_operation.is_empty() && total.flushes > 0 {
            self.row("  flushes", &grouped(total.flushes), "");
        }
        if total.throttled > 0 {
            self.row(
                "  throttled",
                &grouped(total.throttled),
                &format!("for {}", time(total.throttled_ns)),
            );
        }
        if total.errors > 0 {
            self.row("  errors", &grouped(total.errors), "");
        }
    }

    fn add_bytes_read(&mut self, bytes_read: u64, working_set_bytes: Option<u64>) {
        let note = match working_set_bytes {
            Some(distinct @ 1..) => format!("about {} distinct", bytes(distinct)),
            _ => String::new(),
        };
        self.row("  data read", &bytes(bytes_read), &note);
    }

    fn add_share(&mut self, share: &Share) {
        let Some(total) = share.total() else { return };
        self.row(&format!("{} requests", share.id), &grouped(total.count), &share.tag);
        if let Some(data) = &share.data {
            self.add_bytes_read(data.bytes_read, Some(data.working_set_bytes));
            self.row("  data written", &bytes(data.bytes_written), "");
        }
        let mut operations: Vec<_> =
            share.operations.iter().flatten().filter(|(_, it)| it.count > 0).collect();
        operations.sort_by_key(|(_, it)| Reverse(it.latency.total_ns));
        for (name, operation) in operations.into_iter().take(ROWS) {
            let note = total_and_each(operation.latency.total_ns, operation.count);
            self.row(&format!("  {name}"), &grouped(operation.count), &note);
        }
    }

    fn add_passthrough(&mut self, device: &Passthrough) {
        let exits = grouped(device.config_accesses + device.register_accesses);
        let origin = if device.pooled { ", from the pool" } else { "" };
        self.row(&format!("{} exits", device.id), &exits, &format!("{}{origin}", device.address));
        for (way, count) in device.interrupts.iter().flat_map(largest_first) {
            self.row(&format!("  {way} interrupts"), &grouped(count), "");
        }
    }

    fn add_threads(&mut self, stats: &Stats) {
        let Some(mut threads) = stats.threads.clone() else { return };
        threads.sort_by_key(|thread| Reverse(thread.total_ns));
        self.row("CPU time", &time(threads.iter().map(|thread| thread.total_ns).sum()), "");
        for thread in threads.iter().take(ROWS) {
            let parts = [
                ("guest", thread.guest_ns),
                ("system", thread.system_ns),
                ("user", thread.user_ns),
            ];
            let parts = parts.iter().filter(|(_, nanos)| *nanos > 0);
            let parts: Vec<_> =
                parts.map(|(mode, nanos)| format!("{mode} {}", time(*nanos))).collect();
            self.row(&format!("  {}", thread.name), &time(thread.total_ns), &parts.join(", "));
        }
    }

    fn add_times(&mut self, stats: &Stats) {
        let mut marks = Vec::new();
        for (name, text) in [("counters", "guest started"), ("first_output", "first output")] {
            if let Some(stage) = stats.timeline.iter().find(|stage| stage.stage == name) {
                marks.push(format!("{text} at {}", time(stage.done_ns)));
            }
        }
        self.row("Elapsed", &time(stats.elapsed_ns), &marks.join(", "));
        for phase in stats.phases.iter().rev().take(ROWS).rev() {
            let span = &phase.stats;
            let mut counts = Vec::new();
            if let Some(exits) = span.exits.total {
                counts.push(counted(exits, "exit"));
            }
            if let Some(violations) = &span.ept_violations {
                counts.push(counted(violations.total, "EPT violation"));
            }
            let requests = span.devices.iter().map(|device| device.total.requests).sum();
            counts.push(counted(requests, "request"));
            let name = format!("  phase {}", phase.number);
            self.row(&name, &time(span.elapsed_ns), &counts.join(", "));
        }
    }

    fn add_gaps(&mut self, stats: &Stats) {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for (key, name) in
            [("exits.by_reason", "exits by reason"), ("ept_violations", "EPT violations")]
        {
            if let Some(reason) = stats.unavailable.get(key) {
                by_reason.entry(reason).or_default().push(name);
            }
        }
        for (reason, names) in by_reason {
            self.0 += &format!("Not counted: {}: {reason}\n", names.join(" and "));
        }
        if let Some(lost @ 1..) = stats.exits.lost_samples {
            let lost = grouped(lost);
            self.0 +=
                &format!("Samples were lost: reasons and violations may be short by {lost}.\n");
        }
        if stats.host.emulated {
            self.0 += "The host was emulated: counts are true, and times are not.\n";
        }
    }
}
