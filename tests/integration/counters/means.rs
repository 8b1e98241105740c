//! Whether BPF or samples count a VM's exits, and `top`, which counts for a VM that does not.

use std::fs;
use std::process::Command;

use turnstile_bare::step::Access;
use turnstile_bare::step::Provocation::{Cpuid, FirstTouch};
use turnstile_bare::{Step, command_line};
use turnstile_lab::Process;

use crate::bare::{KERNEL, Scratch, Socket, run, start_until_waiting};
use crate::{provoke, reason, region};

fn counts_with_bpf(vm: &Process) -> bool {
    fs::read_to_string(format!("/proc/{}/maps", vm.id())).unwrap().contains("bpf-map")
}

#[test]
fn a_few_vms_count_with_bpf_and_the_rest_from_samples_beside_them() {
    let scratch = Scratch::new();
    let start = |count| {
        let script = command_line(&[provoke(Cpuid, count), provoke(FirstTouch, 512), Step::Wait]);
        let mut command = scratch.turnstile();
        command.args(["--kernel", KERNEL, "--cmdline", &script, "--counters", "reasons"]);
        (count, start_until_waiting(&mut command))
    };
    let vms: Vec<_> = (101..=109).map(start).collect();
    let with_bpf = vms.iter().filter(|(_, vm)| counts_with_bpf(vm)).count();
    assert!((1..=8).contains(&with_bpf), "{with_bpf}");
    for (count, vm) in &vms {
        let stats = Socket::of(vm).stats();
        assert_eq!(reason(&stats.phases[0].stats, "cpuid"), *count);
        assert_eq!(region(&stats.phases[1].stats, "ram"), 1);
        assert_eq!(stats.exits.lost_samples, Some(0));
    }
}

#[test]
fn both_means_put_a_violation_above_4_gib_in_its_region() {
    let scratch = Scratch::new();
    scratch.resize("pmem.img", 2 << 20);
    for level in ["reasons", "timed"] {
        let mut command = scratch.vm(&[Step::Pmem(Access { bytes: 1, ..Access::default() })]);
        run(command.args(["--pmem", "pmem.img", "--counters", level]));
        let stats = scratch.typed_stats();
        assert!(stats.regions.iter().any(|it| it.name == "pmem" && it.start >= 1 << 32));
        // An access that has to wait for its piece of the image to be mapped faults again.
        assert!(matches!(region(&stats, "pmem"), 1..=2), "{level}: {:?}", stats.ept_violations);
        assert_eq!(region(&stats, "dax"), 0, "{level}");
    }
}

#[test]
fn exits_are_counted_in_a_pid_namespace() {
    let scratch = Scratch::new();
    let vm = scratch.vm(&[provoke(Cpuid, 100)]);
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--mount-proc"]).arg(vm.get_program()).args(vm.get_args());
    run(command.current_dir(scratch.path("")));
    assert_eq!(reason(&scratch.typed_stats().phases[0].stats, "cpuid"), 100);
}

#[test]
fn top_shows_the_reasons_of_a_vm_that_does_not_count_them() {
    let scratch = Scratch::new();
    let script = command_line(&[Step::Wait, provoke(Cpuid, u64::MAX)]);
    let mut command = scratch.turnstile();
    command.args(["--kernel", KERNEL, "--cmdline", &script, "--id", "uncounted"]);
    let mut vm = start_until_waiting(&mut command);
    vm.send("\n");
    let top = Process::run(scratch.turnstile().args(["top", "--interval", "300ms"]));
    let top = top.assert_code(0).stdout;
    let details = top.split("\n\n").find(|part| part.starts_with("uncounted: "));
    assert!(details.is_some_and(|details| details.contains("  cpuid ")), "{top}");
    assert!(!counts_with_bpf(&vm));
}
