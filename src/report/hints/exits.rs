//! The exits that a flag would remove.

use turnstile::{Stats, Virtualization};

use super::costs::{Costs, Hint, fraction};
use crate::args::{HugePages, Transport, VmArgs};
use crate::units::{counted, grouped};

/// Fewer exits than this are not worth a hint, however slow the host was over them.
const MIN_EXITS: u64 = 100;

const SMALL_PAGES_PER_HUGE: u64 = 512;

/// An exit to user space takes about as long as this many that KVM serves.
const EXITS_PER_REGISTER_ACCESS: u64 = 3;

pub fn hints(stats: &Stats, args: &VmArgs, costs: &Costs) -> Vec<Hint> {
    let hints = [memory(stats, args, costs), dax(stats, costs), registers(stats, args, costs)];
    hints.into_iter().flatten().collect()
}

fn memory(stats: &Stats, args: &VmArgs, costs: &Costs) -> Option<Hint> {
    let count = violations(stats, "ram").or_else(|| faults_on_ram(stats, args))?;
    if count < MIN_EXITS {
        return None;
    }
    let mostly_small =
        stats.pages.is_some_and(|pages| pages.size_4k > SMALL_PAGES_PER_HUGE * pages.size_2m);
    let advice = match (args.huge_pages, args.prefault) {
        (HugePages::Off, false) => "try --prefault, or --huge-pages thp",
        (HugePages::Off, true) => "try --huge-pages thp",
        (HugePages::Thp, false) if mostly_small => {
            "try --prefault; this host gave few huge pages, see `turnstile doctor`"
        }
        (HugePages::Thp, true) if mostly_small => "try --huge-pages hugetlb",
        (_, false) => "try --prefault",
        (_, true) => return None,
    };
    Some(Hint {
        cause: format!("{} on RAM", counted(count, "EPT violation")),
        cost_ns: violations_ns(stats, count, costs),
        advice: advice.into(),
    })
}

fn dax(stats: &Stats, costs: &Costs) -> Option<Hint> {
    let count = violations(stats, "dax").filter(|count| *count >= MIN_EXITS)?;
    Some(Hint {
        cause: format!("{} in a DAX window", counted(count, "EPT violation")),
        cost_ns: violations_ns(stats, count, costs),
        advice: "if the share has dax=lazy, try dax=eager, which maps reads and sequential writes \
                 ahead on Linux 6.11 or later"
            .into(),
    })
}

/// An MMIO driver reads and acknowledges a status register for each interrupt.
fn registers(stats: &Stats, args: &VmArgs, costs: &Costs) -> Option<Hint> {
    let interrupts: u64 = stats.devices.iter().map(|device| device.total.interrupts).sum();
    let accesses = stats.devices.iter().map(|device| device.register_accesses).sum();
    if !matches!(args.transport, Transport::Mmio) || interrupts.min(accesses) < MIN_EXITS {
        return None;
    }
    Some(Hint {
        cause: format!("{} exits on device registers", grouped(accesses)),
        cost_ns: accesses.saturating_mul(EXITS_PER_REGISTER_ACCESS * costs.exit_ns),
        advice: "try --transport pci".into(),
    })
}

fn violations(stats: &Stats, region: &str) -> Option<u64> {
    stats.ept_violations.as_ref()?.by_region.get(region).copied()
}

/// KVM's own count of the violations that mapped a page, if the guest has only RAM to map.
fn faults_on_ram(stats: &Stats, args: &VmArgs) -> Option<u64> {
    // Another server's requests are not counted, so its share may have used DAX.
    let may_have_mapped_files = stats.shares.iter().any(|share| {
        share.operations.as_ref().is_none_or(|operations| operations.contains_key("setupmapping"))
    });
    if may_have_mapped_files
        || !args.pmem.is_empty()
        || stats.host.virtualization == Virtualization::Software
    {
        return None;
    }
    stats.kvm.as_ref()?.get("pf_fixed").copied()
}

/// The time of `count` of the violations, which only `--counters timed` measures.
fn violations_ns(stats: &Stats, count: u64, costs: &Costs) -> u64 {
    let times = stats.exits.time_ns_by_reason.as_ref();
    match (times.and_then(|times| times.get("ept_violation")), &stats.ept_violations) {
        (Some(&total_ns), Some(all)) => fraction(total_ns, count, all.total),
        _ => count.saturating_mul(costs.exit_ns),
    }
}
