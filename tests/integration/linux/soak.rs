//! Many guests in a row, none of which may be lost.

use std::fs;

use crate::support::{Image, Tree, Vm};

const BOOTS: u32 = 200;
const COPY_BYTES: u32 = 1 << 20;
/// Linux always warns of the emulated processor's XSAVE sizes. Any other taint is a fault.
const TAINT_WARN: u32 = 1 << 9;

/// Four copies run at once, a page at a time, so that interrupts arrive while others are handled.
const COPY: &str = "echo 0 > /sys/block/vdb/queue/read_ahead_kb; \
    echo 4 > /sys/block/vdc/queue/max_sectors_kb; for part in 0 1 2 3; do \
    dd if=/dev/vdb of=/dev/vdc bs=4k count=64 skip=$((part * 64)) seek=$((part * 64)) \
    conv=notrunc,fsync & done; wait";

#[test]
#[ignore = "takes half an hour on the emulated host"]
fn two_hundred_guests_boot_and_copy_a_disk() {
    let root = Tree::new().ext4();
    for boot in 0..BOOTS {
        let data: Vec<u8> =
            (0..COPY_BYTES / 4).flat_map(|word| (word + boot).to_le_bytes()).collect();
        let source = Image::with_contents(&data);
        let copy = Image::blank(COPY_BYTES.into());
        let mut guest = Vm::with_root(&root)
            .flag("--cpus", if boot % 5 == 0 { "2" } else { "1" })
            .flag("--transport", if boot % 2 == 0 { "pci" } else { "mmio" })
            .flag("--cmdline", "cpuhp.parallel=0")
            .flag("--disk", &source)
            .flag("--disk", &copy)
            .boot();
        guest.run(COPY);
        let taints: u32 = guest.run("cat /proc/sys/kernel/tainted").parse().unwrap();
        assert_eq!(taints & !TAINT_WARN, 0, "boot {boot}");
        guest.end_with("sync; poweroff -f").assert("poweroff", 0);
        assert!(fs::read(copy.path()).unwrap() == data, "boot {boot} copied wrongly");
        println!("boot {boot} passed");
    }
}
