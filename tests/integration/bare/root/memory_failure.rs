//! A page of the host's memory that fails under the guest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use turnstile_bare::Step;

use crate::support::*;

const MEMORY_MIB: u64 = 50;
const PAGE: u64 = 4096;

/// Where in the VMM's addresses the guest's RAM starts.
fn start_of_ram(pid: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let ranges = maps.lines().map(|line| {
        let mut addresses = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
        addresses.next().unwrap()..addresses.next().unwrap()
    });
    let ram: Vec<_> = ranges.filter(|range| range.end - range.start == MEMORY_MIB << 20).collect();
    assert_eq!(ram.len(), 1, "{maps}");
    ram[0].start
}

/// Has the kernel treat the page at `address` as it does after an uncorrectable error.
fn poison(pid: u32, address: u64) {
    const FRAME: u64 = (1 << 55) - 1;
    let mut entry = [0; 8];
    let pagemap = File::open(format!("/proc/{pid}/pagemap")).unwrap();
    pagemap.read_exact_at(&mut entry, address / PAGE * 8).unwrap();
    let frame = u64::from_ne_bytes(entry) & FRAME;
    assert_ne!(frame, 0, "the guest has not touched the page");
    fs::write("/sys/devices/system/memory/hard_offline_page", format!("{:#x}", frame * PAGE))
        .unwrap();
}

#[test]
fn touching_a_failed_page_ends_the_run_with_the_cause() {
    let scratch = Scratch::new();
    let mut command = scratch.vm(&[Step::Touch, Step::Wait, Step::Touch]);
    command.args(["--memory", &MEMORY_MIB.to_string(), "--huge-pages", "off"]);
    let mut vm = start_until_waiting(&mut command);
    poison(vm.id(), start_of_ram(vm.id()) + (32 << 20));
    vm.send("\n");
    let output = vm.finish().assert_code(125);
    assert!(output.stderr.contains("memory has an uncorrectable error"), "{}", output.stderr);
}
