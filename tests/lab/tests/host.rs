//! `turnstile-lab host`, and through it the emulator's relay.

use std::fs::{self, File};
use std::process::Command;

use turnstile_lab::Process;

fn lab() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile-lab"));
    command.arg("host");
    command
}

#[test]
fn streams_and_the_status_cross_unchanged_and_only_writable_directories_change() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name| dir.path().join(name);
    let data: Vec<u8> = (0..1_u32 << 20).flat_map(u32::to_le_bytes).collect();
    fs::write(path("in"), &data).unwrap();
    fs::create_dir(path("kept, or so")).unwrap();

    let script = "cat; echo a > lost; cd kept*; echo c > file; echo done >&2; exit 7";
    let mut command = lab();
    command.current_dir(&dir).args(["--writable", "kept, or so", "--", "sh", "-c", script]);
    let stdin = File::open(path("in")).unwrap();
    let stdout = File::create(path("out")).unwrap();
    let output = Process::spawn_with(&mut command, stdin, stdout).finish().assert_code(7);

    assert_eq!(output.stderr, "done\n");
    assert!(fs::read(path("out")).unwrap() == data);
    assert_eq!(fs::read_to_string(path("kept, or so/file")).unwrap(), "c\n");
    assert!(!path("lost").exists());
}

#[test]
fn a_missing_command_is_named() {
    let output = Process::run(lab().args(["--", "no-such-command"])).assert_code(127);
    assert!(output.stderr.contains("cannot run no-such-command"), "{}", output.stderr);
}

#[test]
fn a_crash_of_the_emulated_host_shows_its_kernel_messages() {
    let crash = "grep -q turnstile.emulated=1 /proc/cmdline && echo c > /proc/sysrq-trigger";
    let output = Process::run(lab().args(["--", "sh", "-c", crash])).assert_code(125);
    assert!(output.stderr.contains("sysrq triggered crash"), "{}", output.stderr);
}

#[test]
fn a_cache_without_a_kernel_is_named() {
    let cache = tempfile::tempdir().unwrap();
    let mut command = lab();
    command.env("TURNSTILE_CACHE", cache.path()).args(["--", "true"]);
    let output = Process::run(&mut command);
    let stderr = output.assert_code(125).stderr;
    assert!(stderr.contains(&format!("{}/distribution", cache.path().display())), "{stderr}");
}
