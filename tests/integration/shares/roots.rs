//! A directory as the root.

use std::fs;

use crate::guests::{Guest, Tree, Vm, kernel};
use crate::support::{Snapshot, differences, power_off, root_mount};

fn boot(root: &Tree, options: &str) -> Guest {
    let root = format!("{}{options}", root.path().display());
    Vm::with_kernel(&kernel::vmlinux()).flag("--rootfs", root).boot()
}

fn assert_only_the_guests_write_is_left(options: &str, mounted: &[&str]) {
    let root = Tree::new();
    let before = Snapshot::of(root.path());
    let mut guest = boot(&root, options);
    let mount = root_mount(&mut guest);
    assert!(mounted.iter().all(|word| mount.iter().any(|has| has == word)), "{mount:?}");
    guest.run("echo unsynced >/etc/note");
    power_off(guest);
    assert_eq!(differences(&before, &Snapshot::of(root.path())), ["etc/note"]);
    assert_eq!(fs::read(root.path().join("etc/note")).unwrap(), b"unsynced\n");
}

#[test]
fn a_directory_boots_and_gains_only_what_the_guest_wrote() {
    assert_only_the_guests_write_is_left("", &["virtiofs", "rw"]);
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_directory_boots_with_dax() {
    assert_only_the_guests_write_is_left(",dax", &["virtiofs", "rw", "dax=always"]);
}

#[test]
fn a_read_only_directory_stays_unchanged_even_if_the_guest_remounts_it() {
    let root = Tree::new();
    let before = Snapshot::of(root.path());
    let mut guest = boot(&root, ",ro");
    assert_eq!(root_mount(&mut guest)[..3], ["rootfs", "virtiofs", "ro"]);
    assert_eq!(guest.run("echo scratch >/tmp/file; cat /tmp/file"), "scratch");
    guest.run("mount -o remount,rw /");
    for change in ["touch /etc/note", "rm /bin/ls", "chmod 0 /bin/busybox"] {
        let refusal = guest.run(&format!("! {change}"));
        assert!(refusal.contains("Read-only file system"), "{refusal}");
    }
    power_off(guest);
    assert_eq!(differences(&before, &Snapshot::of(root.path())), [""; 0]);
}
