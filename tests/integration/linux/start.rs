//! What keeps a boot's exits few.

use crate::support::{Tree, Vm};

#[test]
fn a_boot_reaches_turnstile_a_few_hundred_times() {
    let root = Tree::new().ext4();
    // Each character costs two exits, and Linux may complain of reads that the power-off cuts short.
    let vm = Vm::with_root(&root).flag("--cmdline", "loglevel=0 init=/bin/poweroff -- -f");
    let stats = vm.start().finish().assert("poweroff", 0).stats;
    let exits = |kind| stats["exits"]["to_vmm"][kind].as_u64().unwrap();
    let io = exits("io");
    let mmio = exits("mmio");
    println!("{io} port and {mmio} MMIO exits");
    // Configuring PCI through the ports would add 900, and the host bridge in ECAM 90.
    assert!(io < 150 && mmio < 420, "{io} port and {mmio} MMIO exits");
}

#[test]
fn there_is_little_to_probe_and_the_doorbell_is_a_port() {
    let root = Tree::new().ext4();
    let mut guest = Vm::with_root(&root).boot();
    assert_eq!(guest.run("cd /sys/bus/pci/devices; echo *"), "0001:00:01.0");
    assert_eq!(guest.run("cd /sys/bus/machinecheck/devices/machinecheck0; echo bank*"), "bank0");
    assert_eq!(guest.run("echo /dev/ttyS*"), "/dev/ttyS0");
    assert_eq!(guest.run("grep jitterentropy /proc/crypto; true"), "");
    assert_eq!(guest.run("grep virtio /proc/ioports"), "1000-1003 : virtio-pci-modern");
    guest.end_with("poweroff").assert("poweroff", 0);
}
