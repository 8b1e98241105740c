//! A `/dev/kvm` that is there, but that the user may not open.

use std::fs;
use std::process::Command;

use turnstile_lab::{Output, Process};

/// Runs Turnstile as root without capabilities, over a `/dev/kvm` that has this owner and mode.
fn run_with_kvm(owner: &str, mode: &str, args: &[&str]) -> Output {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("bare"), turnstile_bare::ELF).unwrap();
    let script = format!(
        "cp -a /dev/kvm kvm && chown {owner} kvm && chmod {mode} kvm && mount --bind kvm /dev/kvm \
         && exec setpriv --bounding-set=-all \"$@\""
    );
    let mut command = Command::new("unshare");
    command.current_dir(&dir).args(["--mount", "sh", "-c", &script, "sh"]);
    Process::run(command.arg(env!("CARGO_BIN_EXE_turnstile")).args(args))
}

#[test]
fn it_is_refused_with_the_way_to_get_access_and_nothing_is_emulated() {
    for (owner, mode, fix) in [("1:1", "660", "usermod -aG"), ("1:0", "600", "setfacl")] {
        let stderr = run_with_kvm(owner, mode, &["--kernel", "bare"]).assert_code(125).stderr;
        assert!(stderr.contains("cannot open /dev/kvm: Permission denied"), "{stderr}");
        assert!(stderr.contains(fix) && stderr.contains("--emulate always"), "{stderr}");
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
    }
}
