//! `--balloon`: memory that a Linux guest frees goes back to the host.

use std::ffi::OsStr;
use std::fs;

use turnstile::{Command, Disk, PciDevice, Vm};
use turnstile_lab::{Process, eventually};

use crate::guests::Tree;
use crate::socket::Socket;
use crate::{shell, turnstile};

/// Fills 400 MiB, frees them, and then shows that what it kept is whole and that the rest works.
const FILL_AND_FREE: &str = "
    mount -t tmpfs -o size=90% tmpfs /tmp; cd /tmp
    cp /bin/busybox kept
    dd if=/dev/zero of=large bs=1M count=400 2>/dev/null; echo filled; read _
    rm large; echo freed; read _
    for copy in 1 2 3 4 5 6 7 8; do cp kept $copy; cmp $copy /bin/busybox; done";

fn resident_mib(pid: u32) -> u64 {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
    let pages: u64 = statm.split(' ').nth(1).unwrap().parse().unwrap();
    (pages * 4096) >> 20
}

fn assert_memory_returns(root: impl AsRef<OsStr>) {
    let script = format!("set -e; {FILL_AND_FREE}");
    let flags = ["--balloon", "--memory", "640M", "--stats"];
    let mut vm = Process::spawn(&mut shell(&root, &flags, &script));
    vm.wait_for("filled");
    let full = resident_mib(vm.id());
    vm.send("\n");
    vm.wait_for("freed");
    eventually("the host has 90% back", || (resident_mib(vm.id()) + 360 < full).then_some(()));
    let (_, metrics) = Socket::of(&vm).get("/metrics");
    assert!(metrics.contains("\nturnstile_guest_memory_free_bytes{"), "{metrics}");
    vm.send("\n");
    let stderr = vm.finish().assert_code(0).stderr;
    assert!(stderr.starts_with("VM exits") && stderr.contains("  caching files"), "{stderr}");
}

#[test]
fn private_memory_returns() {
    assert_memory_returns(Tree::new().ext4());
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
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
}

#[test]
#[ignore = "it fills its guest twice; `scripts/test --long` runs it"]
fn the_balloon_follows_its_target_and_yields_before_a_process_is_killed() {
    const MIB: u64 = 1 << 20;
    let root = Tree::new().ext4();
    let builder = Vm::builder().rootfs(Disk::new(root.path())).agent(true).memory_mib(256);
    let vm = builder.balloon(true).start().unwrap();
    let run = |script| vm.run(&Command::new("sh").args(["-ec", script])).unwrap().status;
    let balloon = || vm.stats().balloon.unwrap();
    let resize = |bytes| {
        vm.set_balloon_target(bytes).unwrap();
        eventually("the guest obeys", || (balloon().actual_bytes == bytes).then_some(()));
    };
    assert!(run("mount -t tmpfs -o size=200M tmpfs /tmp").success());

    resize(120 * MIB);
    let stats = vm.stats();
    let device = stats.devices.iter().find(|device| device.id == "balloon").unwrap();
    assert!(device.queues[0].bytes_written > 90 * MIB, "{device:?}");
    eventually("the guest's figures show it", || {
        let guest = balloon().guest?;
        (guest.free_bytes? + 120 * MIB < guest.total_bytes?).then_some(())
    });

    assert!(run("dd if=/dev/zero of=/tmp/large bs=1M count=110").success());
    assert!(balloon().actual_bytes < 120 * MIB);
    resize(0);

    let refusal = vm.set_balloon_target(257 * MIB).unwrap_err().to_string();
    assert!(refusal.contains("more than the guest's"), "{refusal}");
    let refusal = vm.add_device(&PciDevice::new("0000:00:00.0")).unwrap_err().to_string();
    assert!(refusal.contains("--balloon"), "{refusal}");
}
