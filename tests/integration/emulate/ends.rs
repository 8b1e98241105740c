//! The ways out: each has its status, and none leaves QEMU behind.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use rustix::process::{Pid, Resource, Rlimit, kill_process, setrlimit};
use turnstile_bare::line::Completed;
use turnstile_bare::step::{End, Ending, Request};
use turnstile_bare::{Line, Step, lines};
use turnstile_lab::{Process, Signal, Terminal};

use crate::support::{Dir, Qemu};

#[test]
fn a_panic_of_the_guest_has_its_status_and_reason() {
    let dir = Dir::new();
    let mut command = dir.emulated(&[Step::End(End { by: Ending::Panic })]);
    // The emulated host has a pool of its own.
    let vm = Process::spawn(command.args(["--huge-pages", "hugetlb"]));
    let qemu = Qemu::of(&vm);
    assert_eq!(vm.finish().assert_code(1).stderr, "turnstile: the guest kernel panicked\n");
    assert!(qemu.is_gone());
    let stats = dir.stats();
    assert_eq!(stats["end"]["reason"], "panic");
    assert_eq!(stats["host"]["emulated"], true);
    assert_eq!(stats["host"]["virtualization"], "svm");
}

#[test]
fn a_guest_outlives_its_input_and_is_stopped_by_a_second_signal() {
    let dir = Dir::new();
    let mut command = dir.emulated(&[Step::Idle]);
    let mut vm = Process::spawn_with(&mut command, Stdio::null(), Stdio::piped());
    vm.wait_for("idle\n");
    let qemu = Qemu::of(&vm);
    vm.signal(Signal::INT);
    vm.signal(Signal::TERM);
    let stderr = vm.finish().assert_code(130).stderr;
    assert!(stderr.contains("before the guest had shut down"), "{stderr}");
    assert!(qemu.is_gone());
}

#[test]
fn writes_beyond_the_file_size_limit_fail_and_the_stop_timeout_cuts_the_power() {
    const LIMIT: u64 = 1 << 30;
    let dir = Dir::new();
    File::create(dir.path("disk")).unwrap().set_len(2 * LIMIT).unwrap();
    let write = |sector| Step::Request(Request::write(sector, 512, 1));
    let mut command = dir.emulated(&[write(LIMIT / 512), write(0), Step::Idle]);
    let limit = Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) };
    // SAFETY: the closure only makes a system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) };
    let mut vm = Process::spawn(command.args(["--disk", "disk", "--stop-timeout", "1"]));
    let console = vm.wait_for("idle\n");
    let statuses = lines(&console).filter_map(|line| match line {
        Line::Completed(completed) => Some(completed.status),
        _ => None,
    });
    assert_eq!(statuses.collect::<Vec<_>>(), [Completed::IOERR, Completed::OK]);
    vm.signal(Signal::TERM);
    assert!(vm.finish().assert_code(143).stderr.contains("--stop-timeout"));
}

#[test]
fn a_signal_ends_an_emulated_host_that_has_yet_to_start() {
    let dir = Dir::new();
    let mut vm = Process::spawn(&mut dir.emulated(&[Step::Idle]));
    let qemu = Qemu::of(&vm);
    kill_process(Pid::from_raw(qemu.id).unwrap(), Signal::STOP).unwrap();
    vm.signal(Signal::TERM);
    let stderr = vm.finish().assert_code(143).stderr;
    assert!(stderr.contains("before the guest had started"), "{stderr}");
    assert!(qemu.is_gone());
}

#[test]
fn the_death_of_qemu_is_a_failure_of_the_host() {
    let dir = Dir::new();
    let terminal = Terminal::open();
    let before = terminal.settings();
    let mut vm = Process::spawn_on(&terminal, &mut dir.emulated(&[Step::Idle]));
    vm.wait_for("idle");
    kill_process(Pid::from_raw(Qemu::of(&vm).id).unwrap(), Signal::KILL).unwrap();
    let stderr = vm.finish().assert_code(125).stderr;
    assert!(stderr.contains("the emulated host failed"), "{stderr}");
    assert_eq!(terminal.settings(), before);
}

#[test]
fn a_detached_start_that_is_interrupted_leaves_no_vm() {
    let dir = Dir::new();
    let id = format!("interrupted-{}", std::process::id());
    let flags = ["--detach", "--id", &id, "--log-level", "debug"];
    let mut launcher = Process::spawn(dir.emulated(&[Step::Idle]).args(flags));
    launcher.wait_for_stderr("with confinement");
    let is_listed = || {
        let mut ps = std::process::Command::new(crate::support::TURNSTILE);
        Process::run(ps.args(["ps", "--quiet"])).stdout.lines().any(|line| line == id)
    };
    assert!(is_listed());
    launcher.signal(Signal::INT);
    assert_eq!(launcher.finish().stdout, "");
    turnstile_lab::eventually("the VM has gone", || (!is_listed()).then_some(()));
}
