//! N of a thing move its counter by N.

use turnstile_bare::step::Provocation::{Cpuid, FirstTouch, MmioRead, PortWrite};

use crate::bare::{Scratch, run};
use crate::{count, provoke, reason, region};

/// More than a ring holds, so that it must be emptied meanwhile.
const N: u64 = 8192;

#[test]
fn each_kind_of_exit_is_counted_exactly_in_the_kernel() {
    count_each_kind_of_exit("reasons");
}

#[test]
fn each_kind_of_exit_is_counted_exactly_from_samples() {
    count_each_kind_of_exit("timed");
}

fn count_each_kind_of_exit(level: &str) {
    let scratch = Scratch::new();
    let steps = [PortWrite, MmioRead, Cpuid, FirstTouch].map(|by| provoke(by, N));
    let console =
        run(scratch.vm(&steps).args(["--huge-pages", "off", "--stats", "--counters", level]));
    let stats = scratch.typed_stats();
    let phases: Vec<_> = stats.phases.iter().map(|phase| &phase.stats).collect();

    let counted = phases.iter().map(|phase| {
        let mmio = reason(phase, "ept_misconfig") + region(phase, "mmio");
        [reason(phase, "io"), mmio, reason(phase, "cpuid"), region(phase, "ram")]
    });
    assert_eq!(
        counted.collect::<Vec<_>>(),
        [[N, 0, 0, 0], [0, N, 0, 0], [0, 0, N, 0], [0, 0, 0, N]]
    );
    // Only the first access to an MMIO page is a violation.
    assert_eq!(region(phases[1], "mmio"), 1);
    assert_eq!(
        [count(&phases[0].exits.to_vmm, "io"), count(&phases[1].exits.to_vmm, "mmio")],
        [N; 2]
    );

    assert_eq!(stats.exits.total, Some(stats.kvm.as_ref().unwrap()["exits"]));
    assert_eq!(stats.ept_violations.as_ref().unwrap().total, reason(&stats, "ept_violation"));
    assert_eq!(stats.sources["exits.total"], "tracepoints");
    assert!(
        stats.pages.is_some_and(|pages| pages.size_4k > N && pages.size_2m == 0),
        "{:?}",
        stats.pages
    );
    let hint = console.stderr.lines().find(|line| line.contains("EPT violations on RAM"));
    assert!(hint.is_some_and(|hint| hint.contains("try --prefault")), "{}", console.stderr);
}

#[test]
fn huge_pages_take_one_violation_each_and_prefaulted_ones_none() {
    let scratch = Scratch::new();
    std::fs::write("/proc/sys/vm/nr_hugepages", "32").unwrap();
    for (flags, violations) in [
        (&[][..], N / 512),
        (&["--shared-memory"], N / 512),
        (&["--huge-pages", "hugetlb"], N / 512),
        (&["--huge-pages", "hugetlb", "--shared-memory"], N / 512),
        (&["--prefault"], 0),
        (&["--prefault", "--shared-memory"], 0),
        (&["--prefault", "--huge-pages", "off"], 0),
    ] {
        run(scratch.vm(&[provoke(FirstTouch, N)]).args(["--memory", "64M"]).args(flags));
        assert_eq!(region(&scratch.typed_stats().phases[0].stats, "ram"), violations, "{flags:?}");
    }
}

#[test]
fn timed_exits_add_up_to_no_more_than_their_phase() {
    let scratch = Scratch::new();
    run(scratch.vm(&[provoke(Cpuid, 1000)]).args(["--counters", "timed"]));
    let phase = &scratch.typed_stats().phases[0].stats;
    let times = phase.exits.time_ns_by_reason.as_ref().unwrap();
    assert_eq!(reason(phase, "cpuid"), 1000);
    assert!(times["cpuid"] > 1000 && !times.contains_key("io"), "{times:?}");
    assert!(times.values().sum::<u64>() < phase.elapsed_ns, "{times:?}");
    assert_eq!(phase.kvm.as_ref().unwrap()["io_exits"], 0);
}
