//! The emulated host delivers each interrupt once.
//!
//! With the instruction clock, QEMU often leaves its loop just after it has injected an interrupt.
//! Without Turnstile's plug-in it then delivers that one again, and this guest hangs or panics.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

#[path = "linux/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "this test uses a part")]
mod guests;

use guests::{Image, Tree, Vm};

turnstile_lab::needs!(InstructionClock);

#[test]
fn linux_takes_twenty_thousand_disk_interrupts() {
    const REQUESTS: u64 = 20_000;
    let root = Tree::new().ext4();
    let data = Image::blank(REQUESTS * 4096);
    let mut guest = Vm::with_root(&root).flag("--disk", &data).boot();

    guest.run("echo 0 > /sys/block/vdb/queue/read_ahead_kb");
    guest.run("dd if=/dev/vdb of=/dev/null bs=4k");
    let taken = guest.run("awk '/virtio/ { sum += $2 } END { print sum }' /proc/interrupts");
    assert!(taken.parse::<u64>().unwrap() >= REQUESTS, "{taken}");
    guest.end_with("poweroff -f").assert("poweroff", 0);
}
