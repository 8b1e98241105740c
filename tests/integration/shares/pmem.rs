//! An image that the guest maps, as its root.

use std::fs;

use crate::guests::{Image, Tree, Vm, kernel, run, tool};
use crate::support::{Cost, MIB, pattern, power_off, root_mount};

fn vm(pmem: &str) -> Vm {
    Vm::with_kernel(&kernel::vmlinux()).flag("--pmem", pmem)
}

#[test]
fn ext4_is_mapped_flushed_and_left_clean() {
    let tree = Tree::new();
    let image = Image::blank(32 << 20);
    fs::write(tree.path().join("data"), pattern(1, 4 * MIB)).unwrap();
    // DAX needs blocks of a page, which mke2fs does not give so small an image by itself.
    run(tool("mke2fs").args(["-q", "-t", "ext4", "-b", "4096", "-d"]).arg(tree.path()).arg(&image));
    let mut guest = vm(image.path().to_str().unwrap()).boot();
    let mount = root_mount(&mut guest);
    assert_eq!(mount[..3], ["/dev/pmem0", "ext4", "rw"]);
    assert!(mount.iter().any(|option| option.starts_with("dax")), "{mount:?}");

    let read = Cost::of(&mut guest, "dd if=/data of=/dev/null bs=1M").print("4 MiB of pmem");
    assert!(read.violations_in("pmem") > 0);
    let synced = Cost::of(&mut guest, "seq 20000 | dd of=/numbers conv=fsync");
    assert!(synced.0.devices[0].total.flushes > 0, "{:?}", synced.0.devices);
    guest.run("echo unsynced >/last");
    power_off(guest);
    assert!(image.read("/numbers").lines().eq((1..=20_000).map(|number| number.to_string())));
    assert_eq!(image.read("/last"), "unsynced\n");
    image.assert_clean_ext4();
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn one_erofs_of_any_size_is_the_root_of_two_vms_at_once() {
    let tree = Tree::new().with_executable("bin/greet", "#!/bin/sh\necho hello\n");
    let image = tree.erofs();
    let before = fs::read(image.path()).unwrap();
    assert!(!before.len().is_multiple_of(2 * MIB));
    let boot = |transport| vm(&image.with_options("ro")).flag("--transport", transport).boot();
    for mut guest in ["pci", "mmio"].map(boot) {
        let mount = root_mount(&mut guest);
        assert_eq!(mount[..3], ["/dev/pmem0", "erofs", "ro"]);
        assert!(mount.iter().any(|option| option == "dax=always"), "{mount:?}");
        assert_eq!(guest.run("greet"), "hello");
        power_off(guest);
    }
    assert!(fs::read(image.path()).unwrap() == before);
}

#[test]
fn a_store_by_the_guests_kernel_that_finds_the_hosts_disk_full_ends_the_run() {
    let disk = Image::blank(4 << 20);
    run(tool("mke2fs").args(["-q", "-t", "ext4", "-b", "4096"]).arg(&disk));
    let dir = tempfile::tempdir().unwrap();
    run(tool("mount").args(["-o", "loop"]).arg(&disk).arg(dir.path()));
    let sparse = dir.path().join("image");
    fs::File::create(&sparse).unwrap().set_len(8 << 20).unwrap();

    let mut guest = crate::support::vm().flag("--pmem", &sparse).boot();
    // A hole can be read on a full disk.
    guest.run("dd if=/dev/pmem0 of=/dev/null bs=1M iflag=direct");
    let ended = guest.end_with("dd if=/dev/zero of=/dev/pmem0 bs=1M oflag=direct");
    run(tool("umount").arg("--lazy").arg(dir.path()));
    let stderr = ended.assert("error", 125).output.stderr;
    assert!(stderr.contains("full disk"), "{stderr}");
}
