//! Each form of kernel, and the command line that it is given.

use std::fs;

use crate::support::{Tree, Vm, initrd, kernel};

/// The virtual and the physical address that the kernel is linked for.
const LINKED_PLACE: &str = "ffffffff81000000 01000000";
const PRINT_PLACE: &str = "echo $(grep -m1 ' _stext$' /proc/kallsyms | cut -c-16) $(grep 'Kernel code' /proc/iomem | cut -d- -f1)";

/// Returns where the kernel lay.
fn assert_boots_with_an_initrd(vm: Vm, kaslr: &str) -> String {
    let initrd = initrd("from the initrd");
    let mut guest = vm.flag("--initrd", &initrd).boot();
    assert_eq!(guest.run("uname -r"), kernel::release());
    assert_eq!(guest.run("cat /greeting"), "from the initrd");
    let place = guest.run(PRINT_PLACE);
    let ended = guest.end_with("poweroff -f").assert("poweroff", 0);
    assert_eq!(ended.stats["kaslr"]["state"], kaslr);
    place
}

#[test]
fn the_default_kernel_lies_elsewhere_on_each_boot_and_knows_it() {
    let vm = || Vm::with_kernel(&kernel::vmlinux());
    let first = assert_boots_with_an_initrd(vm(), "on");
    let root = Tree::new().ext4();
    let mut guest = vm().flag("--rootfs", &root).boot();
    // The kernel has some 100,000 places, so two boots hardly ever pick the same.
    assert_ne!(guest.run(PRINT_PLACE), first);
    // Linux prints "disabled" here unless it has randomized its other regions too.
    guest.end_with("echo c >/proc/sysrq-trigger").assert_console_has("Kernel Offset: 0x");
}

#[test]
fn a_vmlinux_with_a_pvh_note_boots_under_any_name() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("bzImage");
    fs::copy(kernel::vmlinux(), &path).unwrap();
    // A kernel that is moved is not entered by PVH.
    let vm = Vm::with_kernel(&path).flag("--cmdline", "nokaslr");
    assert_eq!(assert_boots_with_an_initrd(vm, "off"), LINKED_PLACE);
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_vmlinux_without_the_note_boots_under_any_name() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("my kernel, v=2.gz");
    kernel::write_without_pvh_note(&path);
    assert_eq!(assert_boots_with_an_initrd(Vm::with_kernel(&path), "off"), LINKED_PLACE);
}

#[test]
fn a_bzimage_boots_under_any_name() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("vmlinux");
    fs::copy(kernel::bzimage(), &path).unwrap();
    assert_boots_with_an_initrd(Vm::with_kernel(&path), "left_to_kernel");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_bzimage_is_given_its_modules_too() {
    let root = Tree::new().ext4();
    let guest = Vm::with_kernel(&kernel::bzimage()).flag("--rootfs", &root).boot();
    guest.end_with("poweroff").assert("poweroff", 0);
}

#[test]
fn quotes_and_the_arguments_of_init_arrive_untouched_after_the_devices() {
    let report = "#!/bin/sh\ncat /proc/cmdline\nprintf '[%s]' \"$note\" \"$@\"\necho\nexec sh\n";
    let root = Tree::new().with_executable("bin/report", report).ext4();
    let cmdline = r#"init=/bin/report note="two  words" -- root=/dev/vdz "b c" d"#;
    let vm = Vm::with_root(&root).flag("--transport", "mmio").flag("--cmdline", cmdline);

    let ended = vm.boot().end_with("poweroff -f").assert("poweroff", 0);
    let ended = ended.assert_console_has("[two  words][root=/dev/vdz][b c][d]");
    let console = ended.output.stdout;
    let seen = console.lines().find_map(|line| line.trim_end().strip_suffix(cmdline));
    assert!(seen.is_some_and(|before| before.contains("virtio_mmio.device=")), "{console}");
}
