//! The costs that a flag would remove.

use turnstile::Stats;

use crate::args::{HugePages, Transport, VmArgs};
use crate::units::{counted, grouped};

/// Fewer events than this are not worth a hint.
const NOTABLE: u64 = 100;

const SMALL_PAGES_PER_HUGE: u64 = 512;

pub fn render(stats: &Stats, args: &VmArgs) -> String {
    let hints = memory(stats, args).into_iter().chain(registers(stats, args)).chain(dax(stats));
    hints.map(|hint| format!("Hint: {hint}\n")).collect()
}

fn memory(stats: &Stats, args: &VmArgs) -> Option<String> {
    let violations = notable_violations(stats, "ram")?;
    let mostly_small =
        stats.pages.is_some_and(|pages| pages.size_4k > SMALL_PAGES_PER_HUGE * pages.size_2m);
    let remedy = match (args.huge_pages, args.prefault) {
        (HugePages::Off, false) => "try --prefault, or --huge-pages thp",
        (HugePages::Off, true) => "try --huge-pages thp",
        (HugePages::Thp, false) if mostly_small => {
            "try --prefault; this host gave few huge pages, see `turnstile doctor`"
        }
        (HugePages::Thp, true) if mostly_small => "try --huge-pages hugetlb",
        (_, false) => "try --prefault",
        (_, true) => return None,
    };
    Some(format!("{violations} on RAM: {remedy}"))
}

fn dax(stats: &Stats) -> Option<String> {
    let count = notable_violations(stats, "dax")?;
    Some(format!("{count} in a DAX window: dax=eager spares reads them, on Linux 6.11 or later"))
}

fn notable_violations(stats: &Stats, region: &str) -> Option<String> {
    let count = *stats.ept_violations.as_ref()?.by_region.get(region)?;
    if count < NOTABLE { None } else { Some(counted(count, "EPT violation")) }
}

/// An MMIO driver reads and acknowledges a status register for each interrupt.
fn registers(stats: &Stats, args: &VmArgs) -> Option<String> {
    let interrupts: u64 = stats.devices.iter().map(|device| device.total.interrupts).sum();
    let accesses = stats.devices.iter().map(|device| device.register_accesses).sum();
    if !matches!(args.transport, Transport::Mmio) || interrupts.min(accesses) < NOTABLE {
        return None;
    }
    Some(format!("{} exits on device registers: try --transport pci", grouped(accesses)))
}
