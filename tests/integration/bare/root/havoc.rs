//! A guest that does its worst. That includes the devices in the host's kernel, so it gets a host
//! that is thrown away.

use std::fs;
use std::time::Duration;

use turnstile_bare::Step;
use turnstile_bare::step::Havoc;
use turnstile_lab::Process;

use crate::support::*;

const GUEST_MIB: u64 = 64;

fn survive(millis: u64) {
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        let mut command = scratch.crowded_vm(&[Step::Havoc(Havoc { millis, ..Havoc::default() })]);
        let mut vm = Process::spawn(command.args([
            "--transport",
            transport,
            "--memory",
            &GUEST_MIB.to_string(),
        ]));
        let mut max_kib = 0;
        let mut max_files = 0;
        while vm.is_running() {
            let status =
                fs::read_to_string(format!("/proc/{}/status", vm.id())).unwrap_or_default();
            let peak = status.lines().find_map(|it| it.strip_prefix("VmHWM:")?.strip_suffix("kB"));
            max_kib = max_kib.max(peak.map_or(0, |it| it.trim().parse().unwrap()));
            max_files = max_files
                .max(fs::read_dir(format!("/proc/{}/fd", vm.id())).map_or(0, Iterator::count));
            std::thread::sleep(Duration::from_millis(50));
        }
        let said = vm.finish().assert_code(0).stderr;
        assert!(said.lines().count() <= 5 && !said.contains("panicked"), "{said}");
        assert!(
            (1..(GUEST_MIB + 32) << 10).contains(&max_kib) && max_files < 200,
            "{max_kib} {max_files}"
        );
        assert!(scratch.disk_counter("requests") > 0 && scratch.disk_counter("errors") > 0);
        assert_eq!(scratch.read(DISK).len(), DISK_BYTES);
    }
}

#[test]
fn the_vmm_lives_through_havoc_within_bounds() {
    survive(2000);
}

#[test]
#[ignore = "it takes a minute on each transport; `scripts/test --long` runs it"]
fn the_vmm_lives_through_a_minute_of_havoc() {
    survive(60_000);
}
