//! `--balloon`: memory that a Linux guest frees goes back to the host.

use std::ffi::OsStr;
use std::fs;

use turnstile::{Disk, PciDevice, Vm};
use turnstile_lab::{Process, eventually};

use crate::guests::Tree;
use crate::{shell, turnstile};

/// Fills 200 MiB, frees them, and then shows that what it kept is whole and that the rest works.
const FILL_AND_FREE: &str = "
    mount -t tmpfs -o size=90% tmpfs /tmp; cd /tmp
    cp /bin/busybox kept
    dd if=/dev/zero of=large bs=1M count=200 2>/dev/null; echo filled; read _
    rm large; echo freed; read _
    for copy in 1 2 3 4 5 6 7 8; do cp kept $copy; cmp $copy /bin/busybox; done";

fn resident_mib(vm: &Process) -> u64 {
    let statm = fs::read_to_string(format!("/proc/{}/statm", vm.id())).unwrap();
    let pages: u64 = statm.split(' ').nth(1).unwrap().parse().unwrap();
    (pages * 4096) >> 20
}

fn assert_memory_returns(root: impl AsRef<OsStr>) {
    let script = format!("set -e; {FILL_AND_FREE}");
    let mut vm = Process::spawn(&mut shell(&root, &["--balloon"], &script));
    vm.wait_for("filled");
    let full = resident_mib(&vm);
    vm.send("\n");
    vm.wait_for("freed");
    eventually("the host has 150 MiB back", || (resident_mib(&vm) + 150 < full).then_some(()));
    vm.send("\n");
    assert_eq!(vm.finish().assert_code(0).stderr, "");
}

#[test]
fn private_memory_returns() {
    assert_memory_returns(Tree::new().ext4());
}

#[test]
fn memory_that_a_file_server_shares_returns() {
    assert_memory_returns(Tree::new().path());
}

#[test]
fn memory_that_is_pinned_or_reserved_is_refused() {
    let root = Tree::new().ext4();
    for flags in [&["--device", "0000:00:00.0"][..], &["--huge-pages", "hugetlb"], &["--prefault"]]
    {
        let mut command = turnstile(&root, &[&["--balloon"], flags].concat(), &["true"]);
        let stderr = Process::run(&mut command).assert_code(125).stderr;
        assert!(stderr.contains("--balloon") && stderr.contains(flags[0]), "{stderr}");
    }
    let vm =
        Vm::builder().rootfs(Disk::new(root.path())).agent(true).balloon(true).start().unwrap();
    let refusal = vm.add_device(&PciDevice::new("0000:00:00.0")).unwrap_err().to_string();
    assert!(refusal.contains("--balloon"), "{refusal}");
}
