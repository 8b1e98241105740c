//! `turnstile doctor`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use turnstile_lab::Process;

use crate::support::{Dir, TURNSTILE, has_hardware_kvm, has_kvm};

fn is_ok(report: &str, name: &str) -> bool {
    let row = report.lines().find(|row| row.get(4..).is_some_and(|row| row.starts_with(name)));
    row.unwrap_or_else(|| panic!("no row {name} in:\n{report}")).starts_with("ok")
}

#[test]
fn it_says_how_linux_runs_here() {
    let report = Process::run(Command::new(TURNSTILE).arg("doctor")).assert_code(0).stdout;
    assert_eq!(is_ok(&report, "KVM"), has_kvm());
    assert!(is_ok(&report, "QEMU") && is_ok(&report, "Default kernel"), "{report}");
    assert!(is_ok(&report, "KASLR"), "{report}");
    assert_eq!(report.contains("run on the emulated host"), !has_hardware_kvm(), "{report}");
}

#[test]
fn it_says_how_to_get_what_is_missing() {
    let empty = Dir::new();
    let mut command = Command::new(TURNSTILE);
    command.arg("doctor").env("PATH", empty.path("")).env("TURNSTILE_CACHE", empty.path(""));
    let report = Process::run(&mut command).assert_code((!has_hardware_kvm()).into()).stdout;
    assert!(!is_ok(&report, "QEMU") && !is_ok(&report, "Default kernel"), "{report}");
    assert!(report.contains("qemu-system-x86") && report.contains("turnstile kernel"), "{report}");
}

#[test]
fn it_says_whether_qemu_delivers_each_interrupt_once() {
    let report = Process::run(Command::new(TURNSTILE).arg("doctor")).assert_code(0).stdout;
    assert!(report.contains("with the plug-in that delivers interrupts once"), "{report}");

    let dir = Dir::new();
    let qemu = dir.path("qemu-system-x86_64");
    let without_plugins = "#!/bin/sh\n[ $1 = --version ] && echo QEMU emulator version 5.2.0\n";
    fs::write(&qemu, without_plugins).unwrap();
    fs::set_permissions(&qemu, Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new(TURNSTILE);
    command.arg("doctor").env("PATH", dir.path(""));
    let report = Process::run(&mut command).assert_code(0).stdout;
    assert!(!is_ok(&report, "QEMU"), "{report}");
    assert!(report.contains("5.2.0 refuses Turnstile's plug-in"), "{report}");
}
