//! The guest's clock is the host's.

use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};
use turnstile::{Command, Disk, Vm};
use turnstile_lab::{Process, eventually};

use crate::guests::Tree;
use crate::shell;

pub const HOUR: i64 = 3600;

fn host_seconds() -> i64 {
    clock_gettime(ClockId::Realtime).tv_sec
}

pub fn step_host_clock(seconds: i64) {
    let now = clock_gettime(ClockId::Realtime);
    clock_settime(ClockId::Realtime, Timespec { tv_sec: now.tv_sec + seconds, ..now }).unwrap();
}

fn output_of(vm: &Vm, script: &str) -> String {
    let output = vm.run(&Command::new("sh").args(["-c", script])).unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Whether a time that the guest reads lies between two that the host reads around it.
pub fn clocks_agree(vm: &Vm) -> bool {
    let before = host_seconds();
    let guest = output_of(vm, "date +%s").trim().parse().unwrap();
    (before..=host_seconds()).contains(&guest)
}

#[test]
fn the_guest_follows_the_host_through_a_pause_and_steps_until_it_sets_its_own_clock() {
    let root = Tree::new().ext4();
    let vm = Vm::builder().rootfs(Disk::new(root.path())).agent(true).start().unwrap();
    assert!(clocks_agree(&vm));

    vm.pause().unwrap();
    step_host_clock(HOUR);
    vm.resume().unwrap();
    eventually("the guest has stepped forward", || clocks_agree(&vm).then_some(()));
    step_host_clock(-HOUR);
    eventually("the guest has stepped back", || clocks_agree(&vm).then_some(()));

    assert_eq!(output_of(&vm, "date -s 2001-02-03 > /dev/null; sleep 3; date +%Y"), "2001\n");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn make_finds_no_file_of_a_share_in_the_future() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("Makefile"), "a.o: a.c\n\t@cp a.c a.o; echo made\n").unwrap();
    let share = format!("src={}", dir.path().display());
    let flags = ["--ephemeral", "--share", &share, "--workdir", "/mnt/src"];
    let output = Process::run(&mut shell("/", &flags, "touch a.c; make")).assert_code(0);
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("made\n", ""));
}
