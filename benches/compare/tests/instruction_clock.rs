//! Runs each kind of Linux load on Turnstile, which must have been built beside this program.

#![cfg(test)]

use std::process::Command;

/// Returns the report, once every trial has passed its own checks.
fn compare(flags: &str) -> String {
    let kernel = turnstile_emulator::find_kernel().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile-compare"));
    command.args(["--allow-debug-build", "--instruction-clock", "--kernel"]).arg(kernel.image());
    command.args(flags.split(' '));
    let output = command.output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
    report
}

#[test]
#[ignore = "it takes two minutes; `scripts/test --long` runs it"]
fn each_kind_of_load_is_counted_in_instructions_and_profiled() {
    let loads = ["fio-write-4-batch", "share-unpack", "pmem-read", "socket-vsock-rr", "linux"];
    let report = compare(&format!(
        "--loads {} --contenders turnstile,turnstile-share --millis 20 --files 20 --profile",
        loads.join(",")
    ));
    assert!(report.contains("- Clock: instructions"), "{report}");
    assert_eq!(report.contains("4 (debug build)\n"), cfg!(debug_assertions), "{report}");
    assert!(!report.contains("µs") && !report.contains("Nanoseconds"), "{report}");
    assert_eq!(report.matches("| To user space |").count(), loads.len(), "{report}");
    let profiles: Vec<_> = report.split("### Profile of ").skip(1).collect();
    assert_eq!(profiles.len(), loads.len(), "{report}");
    for profile in profiles {
        for layer in ["| Guest kernel ", "| KVM ", "| Host kernel "] {
            assert!(profile.contains(layer), "no {layer} in {profile}");
        }
    }
    assert!(report.contains("turnstile_devices::"), "{report}");
}

#[test]
#[ignore = "it restores over 100 guests; `scripts/test --long` runs it"]
fn restores_clones_and_the_balloon_are_measured() {
    let report = compare("--loads restore-linux,clones,balloon --contenders turnstile");
    println!("{report}");
    for column in ["| EPT violations in all |", "| Each of 100 |", "| Seconds to 90% |"] {
        assert!(report.contains(column), "{report}");
    }
}

#[test]
fn a_load_of_the_bare_guest_is_refused() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile-compare"));
    command.args(["--instruction-clock", "--kernel", "/dev/null", "--loads", "read-1"]);
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("`read-1` needs real time"));
}
