//! Processors and memory, as Linux sees them.

use crate::support::{Guest, Vm, initrd, kernel};

/// Linux uses KVM's short cuts for interrupts, and halts at once when it is idle.
fn assert_uses_paravirtual_features(guest: &mut Guest, cores: usize) {
    let mut expected = vec!["kvm_guest_apic_eoi_write", "x2apic enabled", "TSC deadline timer"];
    if cores > 1 {
        // Linux leaves out the flush and the yield unless it has steal time too.
        expected.extend([
            "PV IPIs",
            "pv remote TLB flush",
            "PV sched yield",
            "PV spinlocks enabled",
        ]);
    }
    let log = guest.run("dmesg | grep -E 'kvm-guest|x2apic|TSC deadline'");
    for message in expected {
        assert!(log.contains(message), "no {message:?} in:\n{log}");
    }
    assert_eq!(guest.run("cat /sys/devices/system/cpu/cpuidle/current_driver"), "none");
}

fn assert_one_socket_of(cores: usize) {
    let initrd = initrd("");
    let vm = Vm::with_kernel(&kernel::vmlinux()).flag("--initrd", &initrd);
    let mut guest = vm.flag("--cpus", cores.to_string()).boot();
    assert_eq!(guest.run("nproc"), cores.to_string());
    let host = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = host.lines().find(|line| line.starts_with("model name")).unwrap();
    assert_eq!(guest.run("grep 'model name' /proc/cpuinfo | uniq"), model.trim());

    let all = if cores == 1 { "0".into() } else { format!("0-{}", cores - 1) };
    let files = "physical_package_id core_id thread_siblings_list core_siblings_list";
    let topology = guest.run(&format!(
        "for n in $(seq 0 {}); do cd /sys/devices/system/cpu/cpu$n/topology; echo $(cat {files}); done",
        cores - 1
    ));
    let expected: Vec<_> = (0..cores).map(|core| format!("0 {core} {core} {all}")).collect();
    assert_eq!(topology, expected.join("\n"), "{files}");
    let warnings = "Firmware Bug|ACPI.*(Error|Warning)|WARNING:.*(smpboot|topology|apic|cache)";
    assert_eq!(guest.run(&format!("dmesg | grep -E '{warnings}'; true")), "");
    assert_uses_paravirtual_features(&mut guest, cores);
    guest.end_with("poweroff -f").assert("poweroff", 0);
}

#[test]
fn one_vcpu_is_one_core() {
    assert_one_socket_of(1);
}

#[test]
fn a_power_of_two_of_vcpus_are_cores_of_one_socket() {
    assert_one_socket_of(4);
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn an_odd_number_of_vcpus_are_cores_of_one_socket() {
    assert_one_socket_of(3);
}

#[test]
fn memory_above_4_gib_is_all_there_and_holds_data() {
    const SIZE: u64 = 5 << 30;
    let initrd = initrd("");
    let vm = Vm::with_kernel(&kernel::vmlinux()).flag("--initrd", &initrd);
    let mut guest = vm.flag("--memory", "5G").boot();

    let address = |hex| u64::from_str_radix(hex, 16).unwrap();
    let iomem = guest.run("grep '^[^ ].*System RAM' /proc/iomem | cut -d' ' -f1");
    let ranges = iomem.lines().map(|line| line.split_once('-').unwrap());
    let total: u64 = ranges.map(|(first, last)| address(last) + 1 - address(first)).sum();
    // The first MiB has the PC's holes and the ACPI tables.
    assert!((SIZE - (1 << 20)..=SIZE).contains(&total), "{iomem}");

    assert_eq!(guest.run("dmesg | grep 'IO TLB: mapped'; true"), "");

    // Linux takes pages from the zone above 4 GiB for as long as it has any.
    let high_pages = "awk '/^pgalloc_normal/ { print $2 }' /proc/vmstat";
    let before: u64 = guest.run(high_pages).parse().unwrap();
    guest.run("for n in 1 2 3 4; do cp /bin/busybox /$n; done; cmp /bin/busybox /4");
    assert!(guest.run(high_pages).parse::<u64>().unwrap() > before + 1024);
    guest.end_with("poweroff -f").assert("poweroff", 0);
}
