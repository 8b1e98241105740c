//! A guest mounts, reads and writes a share: each server, on each transport.

use crate::guests::Guest;
use crate::support::{Cost, Dir, MIB, Stock, mount, pattern, power_off, vm};

/// Copies a file on both vCPUs at once, each of which has its own queue.
fn assert_copies(guest: &mut Guest, tag: &str, dir: &Dir) {
    let original = pattern(1, 2 * MIB + 123);
    dir.write("original", &original);
    guest.run(&format!("cd /tmp/{tag}"));
    guest.run("(for cpu in 1 2; do taskset $cpu cp original copy$cpu & done; wait)");
    guest.run("mkdir dir && mv copy2 dir/moved && rm original && sync");
    assert_eq!(guest.run("echo $(find . -type f | sort)"), "./copy1 ./dir/moved");
    assert!(dir.read("copy1") == original && dir.read("dir/moved") == original, "{tag}");
    guest.run(&format!("cd / && umount /tmp/{tag}"));
}

fn assert_every_server_works(transport: &str) {
    let [plain, dax, packaged, rust] = [(); 4].map(|()| Dir::new());
    let servers = (Stock::packaged(&packaged), Stock::rust(&rust));
    let mut guest = vm()
        .flags(&["--transport", transport, "--cpus", "2"])
        .flag("--share", plain.share("plain", ",queues=2"))
        .flag("--share", dax.share("dax", ",queues=2,dax,window=64M"))
        .flag("--fs", servers.0.fs("packaged"))
        .flag("--fs", servers.1.fs("rust"))
        .boot();
    for (tag, dir) in [("plain", &plain), ("dax", &dax), ("packaged", &packaged), ("rust", &rust)] {
        mount(&mut guest, tag, if tag == "dax" { "dax" } else { "rw" });
        assert_copies(&mut guest, tag, dir);
    }

    guest.run("mount -t virtiofs plain /mnt");
    let again = Cost::of(&mut guest, "cmp /mnt/copy1 /mnt/dir/moved");
    assert!(again.requests("plain", "read") > 0);
    power_off(guest);
}

#[test]
fn every_server_works_over_pci() {
    assert_every_server_works("pci");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn every_server_works_over_mmio() {
    assert_every_server_works("mmio");
}
