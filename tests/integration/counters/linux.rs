//! Linux guests, against the host kernel's own histogram and the cost of fresh memory.

use std::fs;

use crate::bare::{Socket, memory_kib, threads_named};
use crate::guests::{Vm, initrd, kernel};
use crate::{reason, region};

const TRACEPOINT: &str = "/sys/kernel/tracing/events/kvm/kvm_exit";
const SVM_EXIT_IOIO: u64 = 0x7b;

/// The kernel's count of the exits of `threads`, by reason's number.
fn histogram(threads: &[i32]) -> Vec<(u64, u64)> {
    let text = fs::read_to_string(format!("{TRACEPOINT}/hist")).unwrap();
    // { common_pid:   12, exit_reason:   123 } hitcount:   5
    let rows = text.lines().filter(|line| line.starts_with('{')).map(|line| {
        let numbers = line.split(|character: char| !character.is_ascii_digit());
        numbers.filter_map(|number| number.parse().ok()).collect::<Vec<u64>>()
    });
    rows.filter(|row| threads.contains(&row[0].try_into().unwrap()))
        .map(|row| (row[1], row[2]))
        .collect()
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn two_vms_each_agree_with_the_kernels_histogram() {
    fs::write(format!("{TRACEPOINT}/trigger"), "hist:keys=common_pid,exit_reason").unwrap();
    let initrd = initrd("");
    let start = |cpus| {
        Vm::with_kernel(&kernel::vmlinux()).flag("--initrd", &initrd).flag("--cpus", cpus).start()
    };
    for mut guest in ["1", "2"].map(start) {
        guest.process.wait_for(" # ");
        let threads = threads_named(&guest.process, "vcpu");
        let stats: turnstile::Stats =
            serde_json::from_value(guest.end_with("poweroff -f").stats).unwrap();

        let histogram = histogram(&threads);
        let ours = stats.exits.total.unwrap();
        let theirs = histogram.iter().map(|(_, count)| count).sum::<u64>();
        println!("{} vCPUs: {ours} exits, and {theirs} in the histogram", threads.len());
        assert!(theirs > 1000 && ours.abs_diff(theirs) <= theirs / 100, "{ours} against {theirs}");
        let io =
            histogram.iter().filter(|(number, _)| *number == SVM_EXIT_IOIO).map(|(_, count)| count);
        assert_eq!(reason(&stats, "io"), io.sum::<u64>());
        assert_eq!(stats.vcpus.iter().map(|vcpu| vcpu.exits.total.unwrap()).sum::<u64>(), ours);
    }
}

#[test]
fn huge_pages_and_prefault_remove_the_violations_of_fresh_memory() {
    let initrd = initrd("");
    let violations = |flags| {
        let mut guest =
            Vm::with_kernel(&kernel::vmlinux()).flag("--initrd", &initrd).flags(flags).boot();
        let socket = Socket::of(&guest.process);
        let before = socket.stats();
        guest.run("dd if=/dev/zero of=/dev/null bs=256M count=1");
        region(&socket.stats().since(&before), "ram")
    };
    let [small, default, prefaulted] =
        [&["--huge-pages", "off"][..], &[], &["--prefault"]].map(violations);
    println!(
        "EPT violations on RAM: {small} on small pages, {default} by default, {prefaulted} prefaulted"
    );
    assert!(
        small > 60_000 && default <= small / 100 && prefaulted <= 10,
        "{small}, {default}, {prefaulted}"
    );
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn an_idle_guest_on_shared_memory_holds_huge_pages_only_where_it_has_been() {
    let initrd = initrd("");
    let guest = Vm::with_kernel(&kernel::vmlinux())
        .flag("--initrd", &initrd)
        .flags(&["--memory", "2G", "--shared-memory"])
        .boot();
    let [resident, huge] =
        ["Rss", "ShmemPmdMapped"].map(|key| memory_kib(&guest.process, key) >> 10);
    println!("{resident} MiB resident, {huge} of them in huge pages");
    assert!(resident < 200 && huge > resident / 2, "{resident} MiB, {huge} huge");
}
