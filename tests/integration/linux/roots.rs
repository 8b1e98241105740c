//! From `--rootfs` to a shell: each kind of image, each transport, and what goes wrong.

use crate::support::{Image, Tree, Vm, kernel};

const ROOT_MOUNT: &str = r#"awk '$2 == "/" { print $1, $3, substr($4, 1, 2) }' /proc/mounts"#;

#[test]
fn fio_runs_on_ext4_and_the_image_is_clean_and_holds_what_it_wrote() {
    let root = Image::with_fio();
    let mut guest = Vm::with_root(&root).boot();
    assert_eq!(guest.run(ROOT_MOUNT), "/dev/vda ext4 rw");
    assert!(guest.run("readlink -f /sys/block/vda").starts_with("/sys/devices/pci"));
    guest.run(
        "fio --name=check --filename=/written --size=4M --rw=randwrite --bs=4k --direct=1 \
         --ioengine=libaio --iodepth=32 --verify=pattern --verify_pattern='\"turnstile-block.\"'",
    );
    // This one is still in the guest's page cache at power-off.
    guest.run("echo unsynced >/last");

    let ended = guest.end_with("poweroff").assert("poweroff", 0);
    assert_eq!(ended.output.stderr, "");
    assert!(ended.stats["devices"][0]["requests"].as_u64().unwrap() > 256, "{}", ended.stats);
    assert!(root.read("/written") == "turnstile-block.".repeat((4 << 20) / 16));
    assert_eq!(root.read("/last"), "unsynced\n");
    root.assert_clean_ext4();
}

#[test]
fn a_root_over_mmio_is_written_and_left_clean() {
    let root = Tree::new().ext4();
    let mut guest = Vm::with_root(&root).flag("--transport", "mmio").boot();
    assert!(!guest.run("readlink -f /sys/block/vda").starts_with("/sys/devices/pci"));
    guest.run("seq 20000 >/numbers");
    guest.end_with("poweroff").assert("poweroff", 0);
    assert!(root.read("/numbers").lines().eq((1..=20_000).map(|number| number.to_string())));
    root.assert_clean_ext4();
}

fn assert_mounts(root: &Image, expected: &str) {
    let mut guest = Vm::with_root(root).boot();
    assert_eq!(guest.run(ROOT_MOUNT), expected);
    assert_eq!(guest.run("echo scratch >/tmp/file; cat /tmp/file"), "scratch");
    let ended = guest.end_with("poweroff").assert("poweroff", 0);
    assert!(!ended.output.stdout.contains("turnstile-init:"), "{}", ended.output.stdout);
}

#[test]
fn erofs_boots() {
    assert_mounts(&Tree::new().erofs(), "/dev/vda erofs ro");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn squashfs_boots() {
    assert_mounts(&Tree::new().squashfs(), "/dev/vda squashfs ro");
}

#[test]
fn one_mbr_partition_boots() {
    assert_mounts(&Tree::new().ext4().in_partition("dos"), "/dev/vda1 ext4 rw");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn one_gpt_partition_boots_with_its_file_system_in_a_module() {
    assert_mounts(&Tree::new().erofs().in_partition("gpt"), "/dev/vda1 erofs ro");
}

#[test]
fn a_root_without_a_file_system_is_named() {
    let root = Image::blank(1 << 20);
    let ended = Vm::with_root(&root).start().finish();
    ended.assert("panic", 1).assert_console_has("/dev/vda holds no ext4, erofs or squashfs");
}

#[test]
fn a_kernel_without_mmio_says_which_flag_to_change() {
    let dir = tempfile::tempdir().unwrap();
    let root = Tree::new().ext4();
    let vm = Vm::with_kernel(&kernel::without_module(dir.path(), "virtio_mmio"));
    // Some distributions build the driver in.
    let vm = vm.flag("--cmdline", "initcall_blacklist=virtio_mmio_init");
    let ended = vm.flag("--rootfs", &root).flag("--transport", "mmio").start().finish();
    ended.assert("panic", 1).assert_console_has("try --transport pci");
}

#[test]
fn a_kernel_without_pci_says_which_flag_to_change() {
    let root = Tree::new().ext4();
    let ended = Vm::with_root(&root).flag("--cmdline", "pci=off").start().finish();
    ended.assert("panic", 1).assert_console_has("try --transport mmio");
}
