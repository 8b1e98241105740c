//! A COMMAND on the emulated host behaves as it does on a real one.

use std::fs;
use std::process::Command;

use turnstile_lab::{Process, Signal, Terminal};

use crate::support::{Dir, TURNSTILE};

pub fn shell(flags: &[&str], script: &str) -> Command {
    let mut command = Command::new(TURNSTILE);
    command.args(["--emulate", "always", "--ephemeral", "--rootfs"]);
    command.arg(turnstile_initramfs::cache_dir().unwrap().join("root/tree"));
    command.args(flags).args(["--", "sh", "-c", script]);
    command
}

#[test]
fn streams_settings_signals_and_the_status_cross() {
    let dir = Dir::new();
    let script = "trap 'echo usr1' USR1; echo $FROM_HERE $PWD $(id -u) >&2; echo > /new; \
                  until read -t 1 line; do :; done; echo $line; cat; exit 3";
    let flags = ["--env", "FROM_HERE", "--stats-json", "stats.json"];
    let mut command = shell(&flags, script);
    let mut vm = Process::spawn(command.env("FROM_HERE", "x y").current_dir(dir.path("")));
    vm.wait_for_stderr("x y / 0\n");
    for _ in 0..4 {
        vm.signal(Signal::USR1);
        vm.wait_for("usr1\n");
    }
    vm.send("line\nrest\0");
    vm.close_stdin();
    let output = vm.finish().assert_code(3);
    assert!(
        output.stdout.ends_with("usr1\nline\nrest\0") && output.stderr == "x y / 0\n",
        "{output:?}"
    );
    assert_eq!(dir.stats()["end"]["reason"], "command");
    assert!(!fs::exists(turnstile_initramfs::cache_dir().unwrap().join("root/tree/new")).unwrap());
}

#[test]
fn the_clock_is_the_real_hosts_and_a_sigterm_to_every_process_loses_nothing() {
    let dir = Dir::new();
    fs::create_dir(dir.path("out")).unwrap();
    // Files in /dev/shm are stamped by the guest's clock, and those on the share by this machine's.
    let script = "cd /mnt/out; touch /dev/shm/before; sleep 0.1; touch host; sleep 0.1; \
                  touch /dev/shm/after; stat -c %y /dev/shm/before host /dev/shm/after; \
                  trap 'sleep 1; echo saved > note; exit 0' TERM; echo ready; \
                  while :; do sleep 0.1; done";
    let mut command = shell(&["--share", "out=out"], script);
    let mut vm = Process::spawn(command.current_dir(dir.path("")));
    let times = vm.wait_for("ready");
    assert!(times.lines().count() == 3 && times.lines().is_sorted(), "{times}");
    // QEMU, and the file servers of the root, the share and the staging directory.
    assert_eq!(vm.signal_with_children(Signal::TERM), 4);
    assert_eq!(vm.finish().assert_code(0).stderr, "");
    assert_eq!(fs::read_to_string(dir.path("out/note")).unwrap(), "saved\n");
}

#[test]
fn a_terminal_follows_the_window() {
    let terminal = Terminal::open();
    terminal.resize(33, 101);
    let script = "trap 'stty size' WINCH; stty size; while :; do sleep 0.1; done";
    let mut vm = Process::spawn_on(&terminal, &mut shell(&["--tty"], script));
    vm.wait_for("33 101\r\n");
    terminal.resize(44, 122);
    vm.wait_for("44 122\r\n");
    vm.send("\x03");
    vm.finish().assert_code(128 + libc::SIGINT);
    assert!(!terminal.is_raw());
}

#[test]
#[ignore = "it needs /dev/net/tun and user namespaces on this machine; `scripts/test --long` runs it"]
fn a_tap_crosses_with_its_mtu() {
    let make_tap = "PATH=$PATH:/usr/sbin; ip tuntap add tap0 mode tap multi_queue && \
                    ip address add 10.0.0.1/24 dev tap0 && ip link set tap0 mtu 3000 up && exec \"$@\"";
    let flags = ["--cpus", "2", "--net", "tap=tap0,ip=10.0.0.2/24"];
    let vm = shell(&flags, "ping -q -c1 -s9000 -W60 10.0.0.1 && cat /sys/class/net/eth0/mtu");
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--net", "sh", "-c", make_tap, "sh", TURNSTILE])
        .args(vm.get_args());
    assert!(Process::run(&mut command).assert_code(0).stdout.ends_with("\n3000\n"));
}
