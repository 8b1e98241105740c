//! What is left to the QEMU of a running guest.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, kill_process};
use turnstile_bare::Step;
use turnstile_lab::{Process, Signal};

use crate::support::{Dir, Qemu};

fn field(status: &str, name: &str) -> u64 {
    let value = status.lines().find_map(|line| line.strip_prefix(&format!("{name}:\t")));
    u64::from_str_radix(value.unwrap(), 16).unwrap()
}

#[test]
fn qemu_keeps_nothing_of_the_users_and_leaves_signals_to_turnstile() {
    let dir = Dir::new();
    fs::write(dir.path("secret"), "key").unwrap();
    let turnstile = dir.emulated(&[Step::Idle]);
    let mut shell = Command::new("sh");
    shell.current_dir(dir.path("")).env("TOKEN", "hunter2");
    shell.args(["-c", "exec \"$@\" 7<secret", "sh"]);
    let mut vm = Process::spawn(shell.arg(turnstile.get_program()).args(turnstile.get_args()));
    vm.wait_for("idle\n");
    let qemu = Qemu::of(&vm);

    let own_filters = field(&fs::read_to_string("/proc/self/status").unwrap(), "Seccomp_filters");
    let threads = fs::read_dir(format!("/proc/{}/task", qemu.id)).unwrap().flatten();
    // A worker may end meanwhile, but the main thread and the processor's stay.
    let statuses: Vec<_> =
        threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok()).collect();
    assert!(statuses.len() >= 2);
    for status in statuses {
        assert_eq!(field(&status, "Seccomp_filters"), own_filters + 2, "{status}");
        assert_eq!(field(&status, "NoNewPrivs"), 1, "{status}");
        assert_eq!(field(&status, "CapPrm"), 0, "{status}");
    }
    assert!(qemu.open_paths().iter().all(|path| !path.ends_with("secret")));
    let environment = fs::read_to_string(format!("/proc/{}/environ", qemu.id)).unwrap();
    assert!(!environment.contains("hunter2"), "{environment}");

    kill_process(Pid::from_raw(qemu.id).unwrap(), Signal::TERM).unwrap();
    vm.signal(Signal::INT);
    vm.signal(Signal::TERM);
    vm.finish().assert_code(130);
    assert_eq!(dir.stats()["end"]["reason"], "signal");
}
