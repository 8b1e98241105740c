//! Which host a guest gets, and what is said when there is none.

use std::fs;
use std::process::Command;

use turnstile_lab::Process;

use crate::support::{Dir, TURNSTILE, has_hardware_kvm, has_kvm, linux_kernel};

#[test]
fn a_kernel_that_is_not_linux_is_emulated_only_without_any_kvm() {
    let dir = Dir::new();
    let output = Process::run(dir.command(&[]).args(["--stats-json", "stats.json"])).assert_code(0);
    assert_eq!(dir.stats()["host"]["emulated"], !has_kvm());
    assert_eq!(output.stderr.lines().count(), usize::from(!has_kvm()), "{}", output.stderr);
}

#[test]
fn never_means_this_hosts_kvm_or_nothing() {
    let dir = Dir::new();
    let output = Process::run(dir.command(&[]).args(["--emulate", "never"]));
    let output = output.assert_code(if has_kvm() { 0 } else { 125 });
    assert_eq!(output.stderr.contains("/dev/kvm"), !has_kvm(), "{}", output.stderr);
    assert!(!output.stderr.contains("emulated host"), "{}", output.stderr);
}

#[test]
fn the_library_never_falls_back() {
    let started = turnstile::Vm::builder().kernel(linux_kernel()).start();
    let emulated = started.ok().map(|vm| vm.stats().host.emulated);
    assert_eq!(emulated, has_kvm().then_some(false));
}

#[test]
fn a_missing_part_of_the_emulator_is_named_with_its_fix() {
    let dir = Dir::new();
    for (variable, fix) in [("PATH", "qemu-system-x86"), ("TURNSTILE_CACHE", "turnstile kernel")] {
        let output = Process::run(dir.emulated(&[]).env(variable, dir.path(""))).assert_code(125);
        assert!(output.stderr.contains(fix), "{}", output.stderr);
        assert_eq!(output.stderr.lines().count(), 1, "{}", output.stderr);
    }
}

#[test]
fn linux_needs_qemu_only_without_hardware_virtualization() {
    let dir = Dir::new();
    let mut command = Command::new(TURNSTILE);
    command.env("PATH", dir.path("")).arg("--kernel").arg(linux_kernel());
    let output = Process::run(&mut command);
    // A kernel that does run panics, since it has no root to mount.
    let (status, reason) = if has_hardware_kvm() { (1, "panicked") } else { (125, "instead") };
    let stderr = output.assert_code(status).stderr;
    assert!(stderr.contains(reason), "{stderr}");
}

#[test]
fn wrong_flags_are_refused_by_the_paths_that_the_user_gave() {
    let dir = Dir::new();
    let output = Process::run(dir.emulated(&[]).args(["--disk", "absent.img"])).assert_code(2);
    assert!(output.stderr.contains("--disk absent.img"), "{}", output.stderr);

    let mut command = dir.command(&[]);
    command.args(["--emulate", "always", "--stats-json", "bare"]);
    let output = Process::run(&mut command).assert_code(2);
    assert!(output.stderr.contains("--stats-json bare"), "{}", output.stderr);
    assert!(fs::read(dir.path("bare")).unwrap() == turnstile_bare::ELF);
}

#[test]
fn the_command_has_no_hidden_way_into_the_test_kit() {
    let output = Process::run(Command::new(TURNSTILE).args(["--turnstile-lab-enter", "plan"]));
    let stderr = output.assert_code(2).stderr;
    assert!(stderr.contains("unexpected argument '--turnstile-lab-enter'"), "{stderr}");
}
