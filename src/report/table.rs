//! The statistics as a person reads them: the largest costs first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use turnstile::Stats;
use turnstile::stats::{Device, Passthrough, Share};

use crate::units::{bytes, counted, grouped, largest_first, time};

/// Longer lists are cut here. The JSON has them whole.
const ROWS: usize = 8;

#[derive(Default)]
struct Table(String);

pub fn render(stats: &Stats) -> String {
    let mut table = Table::default();
    table.add_exits(stats);
    table.add_memory(stats);
    let mut devices: Vec<_> = stats.devices.iter().collect();
    devices.sort_by_key(|device| Reverse(device.total.requests));
    devices.into_iter().for_each(|device| table.add_device(device));
    stats.shares.iter().for_each(|share| table.add_share(share));
    stats.passthrough.iter().for_each(|device| table.add_passthrough(device));
    table.add_threads(stats);
    table.add_times(stats);
    table.add_gaps(stats);
    table.0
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
        reasons.sort_by_key(|(reason, _)| Reverse(time_of(reason).filter(|_| *reason != "hlt")));
        for &(reason, count) in reasons.iter().take(ROWS) {
            let note = match (time_of(reason), &exits.by_reason) {
                (Some(total), _) => format!("{}, {} each", time(total), time(total / count)),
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
            let [small, large, huge] = [pages.size_4k, pages.size_2m, pages.size_1g];
            let note = format!(
                "{} of 4 KiB, {} of 2 MiB, {huge} of 1 GiB",
                grouped(small),
                grouped(large)
            );
            self.row("Pages mapped", &grouped(small + large + huge), &note);
        }
    }

    fn add_device(&mut self, device: &Device) {
        let total = &device.total;
        let each =
            total.exits_per_request.map_or(String::new(), |exits| format!("{exits:.3} exits each"));
        self.row(&format!("{} requests", device.id), &grouped(total.requests), &each);
        let [Some(median), Some(tail)] = [50, 99].map(|percent| total.latency.bound_ns(percent))
        else {
            return;
        };
        self.row("  read", &bytes(total.bytes_read), "");
        self.row(
            "  written",
            &bytes(total.bytes_written),
            &format!("flushes: {}", grouped(total.flushes)),
        );
        self.row(
            "  notifications",
            &grouped(total.notifications),
            &format!("interrupts: {}", grouped(total.interrupts)),
        );
        self.row("  half took under", &time(median), &format!("99% under {}", time(tail)));
        for (name, count) in [("  throttled", total.throttled), ("  errors", total.errors)] {
            if count > 0 {
                self.row(name, &grouped(count), "");
            }
        }
    }

    fn add_share(&mut self, share: &Share) {
        let Some(total) = share.total() else { return };
        self.row(&format!("{} requests", share.id), &grouped(total.count), &share.tag);
        let mut operations: Vec<_> =
            share.operations.iter().flatten().filter(|(_, it)| it.count > 0).collect();
        operations.sort_by_key(|(_, it)| Reverse(it.latency.total_ns));
        for (name, it) in operations.into_iter().take(ROWS) {
            let note = format!(
                "{}, {} each",
                time(it.latency.total_ns),
                time(it.latency.total_ns / it.count)
            );
            self.row(&format!("  {name}"), &grouped(it.count), &note);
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
        let done = |name| {
            stats.timeline.iter().find(|stage| stage.stage == name).map(|stage| time(stage.done_ns))
        };
        let marks =
            [("guest started at", done("counters")), ("first output at", done("first_output"))];
        let marks: Vec<_> =
            marks.into_iter().filter_map(|(name, at)| Some(format!("{name} {}", at?))).collect();
        self.row("Elapsed", &time(stats.elapsed_ns), &marks.join(", "));
        for phase in stats.phases.iter().rev().take(ROWS).rev() {
            let counts = [
                ("exit", phase.stats.exits.total),
                (
                    "EPT violation",
                    phase.stats.ept_violations.as_ref().map(|violations| violations.total),
                ),
                (
                    "request",
                    Some(phase.stats.devices.iter().map(|device| device.total.requests).sum()),
                ),
            ];
            let counts: Vec<_> = counts
                .into_iter()
                .filter_map(|(noun, count)| Some(counted(count?, noun)))
                .collect();
            self.row(
                &format!("  phase {}", phase.number),
                &time(phase.stats.elapsed_ns),
                &counts.join(", "),
            );
        }
    }

    fn add_gaps(&mut self, stats: &Stats) {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for (key, name) in
            [("exits.by_reason", "exits by reason"), ("ept_violations", "EPT violations")]
        {
            stats
                .unavailable
                .get(key)
                .into_iter()
                .for_each(|reason| by_reason.entry(reason).or_default().push(name));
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
