//! Storage controllers, and what their requests cost.

use std::fs;

use turnstile_lab::TestDevice::{FirstOfPair, Sata, SecondOfPair};

use crate::support::{Turn, Vm, count, hex};

#[test]
fn fio_verifies_a_virtual_function_over_msix_and_no_request_reaches_turnstile() {
    const REQUESTS: u64 = 2 * (16 << 20) / 4096;
    let turn = Turn::take();
    let mut guest = Vm::new().device(turn.vf(0)).flag("--cpus", "2").boot();
    let before = guest.stats();
    guest.verify_disk(0..16);
    let after = guest.stats();
    let growth = |pointer| count(&after, pointer) - count(&before, pointer);

    let device = &after["passthrough"][0];
    assert!(device["address"] == turn.vf(0) && device["pooled"] == false, "{device}");
    assert!(growth("/passthrough/0/interrupts/msix") >= REQUESTS / 8, "{device}");
    // Setting the device up took both kinds of access, so they are being counted.
    for accesses in ["/passthrough/0/register_accesses", "/passthrough/0/config_accesses"] {
        assert!(count(&before, accesses) > 0 && growth(accesses) == 0, "{accesses}: {device}");
    }
    let to_vmm = growth("/exits/to_vmm/io") + growth("/exits/to_vmm/mmio");
    assert!(to_vmm < REQUESTS / 100, "{} {}", before["exits"], after["exits"]);
    assert_eq!(guest.finish().stderr, "");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_sata_disk_works_over_msi() {
    let _turn = Turn::take();
    // The disk's driver is not the controller's, so the guest loads it and waits by itself.
    let device = format!("{},timeout=0", Sata.address());
    let mut guest = Vm::new().generic_kernel().share_modules().device(device).boot();
    guest.run(
        "ln -s /mnt/modules /lib/modules; modprobe -a ahci sd_mod; \
         until test -b /dev/sda; do sleep 0.1; done; grep 'PCI-MSI-.*ahci' /proc/interrupts",
    );
    let before = guest.stats();
    guest.assert_disk_works("sda");
    let after = guest.stats();
    let msi = "/passthrough/0/interrupts/msi";
    assert!(count(&after, msi) >= count(&before, msi) + 2, "{}", after["passthrough"]);
    guest.finish();
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn two_guests_use_two_virtual_functions_at_once_beside_a_share() {
    let turn = Turn::take();
    let dir = tempfile::tempdir().unwrap();
    let share = format!("data={}", dir.path().display());
    let mut guests = [0, 1].map(|vf| Vm::new().device(turn.vf(vf)).flag("--share", &share).start());
    for guest in &mut guests {
        guest.run("true");
    }
    guests[0].begin_verifying_disk(0..4);
    guests[1].verify_disk(4..8);
    guests[0].result();

    // From the share to the namespace through one guest, and back through the other.
    let text = "through two guests\n".repeat(4096);
    fs::write(dir.path().join("in"), &text).unwrap();
    guests[0].run("dd if=/mnt/data/in of=/dev/nvme0n1 bs=4k oflag=direct");
    guests[1].run("dd if=/dev/nvme0n1 of=/mnt/data/out bs=4k count=19 iflag=direct");
    Vm::new().device(turn.vf(0)).assert_fails_with(&[turn.vf(0), "in use"]);
    for guest in guests {
        guest.finish();
    }
    assert!(fs::read_to_string(dir.path().join("out")).unwrap() == text);
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn two_devices_of_one_group_work_beside_one_of_another() {
    let turn = Turn::take();
    let addresses = [FirstOfPair.address(), turn.vf(0), SecondOfPair.address()];
    let mut guest = addresses.iter().fold(Vm::new(), Vm::device).boot();
    let serials = guest.run("cat /sys/class/nvme/*/serial");
    assert!(serials.contains("first") && serials.contains("second"), "{serials}");
    for disk in ["nvme0n1", "nvme1n1", "nvme2n1"] {
        guest.assert_disk_works(disk);
    }
    let stats = guest.stats();
    for (index, address) in addresses.into_iter().enumerate() {
        assert_eq!(stats["passthrough"][index]["address"], address);
        assert!(count(&stats, &format!("/passthrough/{index}/interrupts/msix")) > 0);
    }
    guest.finish();
}

/// The IOMMU has 39 bits and the processor 40, so RAM can be mapped for DMA and not all else can.
#[test]
fn dma_reaches_ram_above_4_gib_through_an_iommu_that_is_narrower_than_the_processor() {
    let turn = Turn::take();
    let capabilities = fs::read_to_string("/sys/class/iommu/dmar0/intel-iommu/cap").unwrap();
    assert_eq!((hex(capabilities.trim()) >> 16 & 0x3f) + 1, 39);
    assert!(fs::read_to_string("/proc/cpuinfo").unwrap().contains("40 bits physical"));

    let mut guest = Vm::with_memory(3400).device(turn.vf(0)).boot();
    // Linux takes a process's pages from the highest zone first.
    guest.run("grep '^1000.*System RAM' /proc/iomem");
    guest.assert_disk_works("nvme0n1");
    guest.finish();
}
