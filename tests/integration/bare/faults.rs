//! A host that fails or forbids.

use std::os::unix::process::CommandExt;

use rustix::process::{Resource, Rlimit, setrlimit};
use turnstile_bare::line::Completed;
use turnstile_bare::step::{Check, Load, Operation};
use turnstile_bare::{Step, pattern};
use turnstile_lab::{Output, Process};

use crate::support::*;

const OK: u8 = Completed::OK;
const IOERR: u8 = Completed::IOERR;

#[test]
fn what_was_cut_off_a_shrunken_image_fails_and_the_rest_works() {
    const KEPT: u64 = DISK_SECTORS / 2;
    let gone = [read(KEPT, 4096), read(KEPT - 8, 8192), write(KEPT + 8, 4096, 1)];
    let kept = [write(0, 4096, 1), read(KEPT - 8, 4096), flush()];
    let steps = [&[read(KEPT, 4096), Step::Wait][..], &gone, &kept].concat();
    for mode in ["engine=auto", "engine=threads", "direct"] {
        let scratch = Scratch::new();
        let vm = start_until_waiting(&mut scratch.vm_with(format!("{DISK},{mode}"), &steps));
        scratch.resize(DISK, KEPT * 512);
        let console = resume(vm);

        assert_eq!(console.statuses(), [OK, IOERR, IOERR, IOERR, OK, OK, OK], "{mode}");
        assert!(console.stderr.contains("shrunk"), "{mode}: {}", console.stderr);
        assert_eq!(scratch.read(DISK).len(), DISK_BYTES / 2, "{mode}");
    }
}

#[test]
fn a_mapped_image_that_shrinks_fails_its_reads_within_the_sandbox() {
    let scratch = Scratch::new();
    let last = DISK_SECTORS / 2;
    let warm = Step::Load(Load { count: 2000, check: Check::All, ..Load::default() });
    let steps = [warm, Step::Wait, read(last, 512), read(0, 512)];
    let vm = start_until_waiting(&mut scratch.vm_with("disk.img,engine=mmap", &steps));
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", vm.id())).unwrap();
    assert!(maps.contains(DISK), "{maps}");
    scratch.resize(DISK, last * 512);
    assert_eq!(resume(vm).statuses(), [IOERR, OK]);
}

#[test]
fn an_error_of_the_hosts_disk_fails_only_its_request() {
    let steps = [read(0, 512), write(0, 512, 1), flush()];
    for (call, statuses) in
        [(libc::SYS_preadv2, [IOERR, OK, OK]), (libc::SYS_pwrite64, [OK, IOERR, OK])]
    {
        let scratch = Scratch::new();
        // A filter cannot reach into io_uring.
        let mut vm = scratch.vm_with("disk.img,engine=threads", &steps);
        let console = run(fail_system_calls(&mut vm, &[call], libc::EIO));
        assert_eq!(console.statuses(), statuses);
        assert!(console.stderr.contains("Input/output error"), "{}", console.stderr);
    }
}

#[test]
fn a_write_beyond_the_file_size_limit_fails_and_the_vm_runs_on() {
    let scratch = Scratch::new();
    let mut vm = scratch.vm_with(DISK, &[write(DISK_SECTORS - 1, 512, 1), write(0, 512, 1)]);
    let limit = Rlimit { current: Some(1 << 20), maximum: Some(1 << 20) };
    // SAFETY: the closure only makes a system call.
    unsafe { vm.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) };
    assert_eq!(run(&mut vm).statuses(), [IOERR, OK]);
}

#[test]
fn requests_that_block_are_served_where_io_uring_is_forbidden() {
    let calls = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    let reads = Load { depth: 16, count: 500, check: Check::All, ..Load::default() };
    let writes = Load { operation: Operation::Write, ..reads };
    for (disk, errno) in [(DISK, libc::EPERM), ("disk.img,direct", libc::ENOSYS)] {
        let scratch = Scratch::new();
        scratch.evict_disk();
        let mut vm = scratch.vm_with(disk, &[Step::Load(reads), Step::Load(writes), flush()]);
        let console = run(fail_system_calls(&mut vm, &calls, errno));

        assert_eq!((console.statuses(), console.stderr.as_str()), (vec![OK], ""));
        assert_eq!(scratch.disk_counter("requests"), 1001);
        assert!(scratch.disk_counter("deferred") > 1, "only the flush would have blocked");
        assert!(pattern::all_match(&scratch.read(DISK), 0));
    }
}

#[test]
fn wherever_the_descriptors_run_out_it_says_so_and_nothing_panics() {
    let scratch = Scratch::new();
    let works = |limit: &u64| {
        let mut vm = scratch.vm_with(DISK, &[Step::Open(Default::default())]);
        let rlimit = Rlimit { current: Some(*limit), maximum: Some(*limit) };
        // SAFETY: the closure only makes a system call.
        unsafe { vm.pre_exec(move || Ok(setrlimit(Resource::Nofile, rlimit)?)) };
        let Output { status, stderr, .. } = Process::run(&mut vm);
        assert!(stderr.is_empty() || stderr.contains("Too many open files"), "{limit}: {stderr}");
        assert!(
            matches!(status.code(), Some(0 | 2 | 125)) && !stderr.contains("panicked"),
            "{limit}: {stderr}"
        );
        status.success() && stderr.is_empty()
    };
    assert!((6..200).find(works).is_some_and(|enough| enough > 20));
}
