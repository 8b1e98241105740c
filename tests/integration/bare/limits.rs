//! Rate limits, whose buckets start with a second's worth of tokens, and the process's own limits.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use turnstile_bare::Step;
use turnstile_bare::step::{Beside, Load, Operation};
use turnstile_lab::{Process, Signal};

use crate::support::*;

/// How many of the requests had to wait. All must succeed.
fn throttled(limit: &str, step: Step) -> u64 {
    let scratch = Scratch::new();
    run(&mut scratch.vm_with(format!("{DISK},{limit}"), &[step]));
    assert_ne!(scratch.disk_counter("requests"), 0);
    assert_eq!(scratch.disk_counter("errors"), 0);
    scratch.disk_counter("throttled")
}

#[test]
fn bytes_beyond_the_bucket_wait() {
    let reading = read(0, 65 << 10);
    let writing = write(0, 65 << 10, 1);
    assert_eq!(throttled("bandwidth=65K", reading), 0);
    assert_eq!(throttled("bandwidth=64K", reading), 1);
    assert_eq!(throttled("bandwidth=64K", writing), 1);
    assert_eq!(throttled("write-bandwidth=64K", reading), 0);
    assert_eq!(throttled("write-bandwidth=64K", writing), 1);
}

#[test]
fn requests_beyond_the_bucket_wait() {
    // All arrive together, so the bucket does not refill between them.
    let burst = |operation| Step::Load(Load { operation, depth: 32, count: 32, ..Load::default() });
    let reads = burst(Operation::Read);
    let writes = burst(Operation::Write);
    assert_eq!(throttled("iops=32", reads), 0);
    assert!((1..=16).contains(&throttled("iops=16", reads)));
    assert_eq!(throttled("write-iops=16", reads), 0);
    assert!((1..=16).contains(&throttled("write-iops=16", writes)));
}

#[test]
fn a_write_that_waits_for_an_hour_holds_up_neither_reads_nor_the_end() {
    let scratch = Scratch::new();
    let sectors = DISK_SECTORS / 2;
    let load = Load { count: 100, sectors, beside: Beside::Writes, ..Load::default() };
    let mut vm =
        Process::spawn(&mut scratch.vm_with("disk.img,write-bandwidth=1B", &[Step::Load(load)]));
    vm.wait_for("timed\n");
    vm.signal(Signal::INT);
    vm.signal(Signal::TERM);
    vm.finish().assert_code(130);

    let counters = ["bytes_read", "bytes_written", "throttled"];
    assert_eq!(counters.map(|name| scratch.disk_counter(name)), [100 * 4096, 0, 1]);
}

fn with_limit(command: &mut Command, resource: Resource, limit: Rlimit) -> &mut Command {
    // SAFETY: the closure only makes a system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit)?)) }
}

fn exactly(limit: u64) -> Rlimit {
    Rlimit { current: Some(limit), maximum: Some(limit) }
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised() {
    let scratch = Scratch::new();
    let soft = Rlimit { current: Some(12), ..getrlimit(Resource::Nofile) };
    let mut vm = scratch.vm_with("disk.img,queues=64", &[read(0, 512)]);
    assert_eq!(run(with_limit(&mut vm, Resource::Nofile, soft)).statuses(), [0]);
}

#[test]
fn a_disk_that_gets_no_descriptor_fails_the_run_by_name() {
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        let mut vm = scratch.vm_with(DISK, &[Step::Wait, read(0, 512)]);
        let mut vm = start_until_waiting(vm.args(["--transport", transport]));
        let pid = Pid::from_raw(vm.id().cast_signed());
        prlimit(pid, Resource::Nofile, exactly(3)).unwrap();
        vm.send("\n");
        let stderr = vm.finish().assert_code(125).stderr;
        assert!(stderr.contains("cannot start disk0: Too many open files"), "{stderr}");
        assert_eq!(scratch.stats()["end"]["reason"], "error");
    }
}

#[test]
fn shared_memory_beyond_the_file_size_limit_is_an_error_that_names_the_limit() {
    let scratch = Scratch::new();
    let mut vm = scratch.vm(&[]);
    with_limit(vm.arg("--shared-memory"), Resource::Fsize, exactly(1 << 20));
    let stderr = Process::run(&mut vm).assert_code(125).stderr;
    assert!(stderr.contains("`ulimit -f`"), "{stderr}");
}
