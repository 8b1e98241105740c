//! What cannot be counted is absent, with the reason.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{fs, ptr};

use rustix::pipe::fcntl_getpipe_size;
use turnstile_bare::step::Provocation::{Cpuid, FirstTouch};
use turnstile_bare::{Step, command_line};
use turnstile_lab::{Process, eventually};

use crate::bare::{
    KERNEL, Scratch, Socket, resume, run, start_until_waiting, threads_named, wait_until_at_rest,
};
use crate::guests::{self, tool};
use crate::{provoke, reason};

const NOBODY: u32 = 65534;

/// A VM that is run by a user without privileges, from a copy of the command in `scratch`.
fn as_nobody(scratch: &Scratch, steps: &[Step]) -> Command {
    for (path, mode) in [(scratch.path("").as_path(), 0o777), ("/dev/kvm".as_ref(), 0o666)] {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }
    // The build directory may be out of this user's reach.
    fs::copy(env!("CARGO_BIN_EXE_turnstile"), scratch.path("turnstile")).unwrap();
    let mut command = Command::new(scratch.path("turnstile"));
    command.args(scratch.vm(steps).get_args());
    command.current_dir(scratch.path("")).uid(NOBODY).gid(NOBODY);
    command
}

#[test]
fn reasons_are_counted_only_for_a_report_or_on_request() {
    let scratch = Scratch::new();
    let script = command_line(&[provoke(Cpuid, 100), Step::Wait]);
    let stats_with = |flags: &[&str]| {
        let mut command = scratch.turnstile();
        command.args(["--kernel", KERNEL, "--cmdline", &script]).args(flags);
        Socket::of(&start_until_waiting(&mut command)).stats()
    };
    for flags in [&[][..], &["--stats", "--counters", "basic"]] {
        let stats = stats_with(flags);
        assert!(stats.exits.total > Some(100), "{flags:?}");
        assert!(stats.unavailable["exits.by_reason"].contains("--counters reasons"), "{flags:?}");
    }
    for flags in [&["--stats"][..], &["--stats-lines", "lines"], &["--counters", "reasons"]] {
        assert_eq!(reason(&stats_with(flags).phases[0].stats, "cpuid"), 100, "{flags:?}");
    }
}

#[test]
fn the_documented_steps_allow_counting_under_debians_paranoia() {
    const PARANOIA: &str = "/proc/sys/kernel/perf_event_paranoid";
    let scratch = Scratch::new();
    let mut command = as_nobody(&scratch, &[provoke(Cpuid, 100)]);
    guests::run(tool("setcap").arg("cap_perfmon+ep").arg(scratch.path("turnstile")));
    let options = format!("remount,mode=750,gid={NOBODY}");
    guests::run(tool("mount").args(["-o", &options, "/sys/kernel/tracing"]));

    fs::write(PARANOIA, "3").unwrap();
    run(&mut command);
    let why = &scratch.typed_stats().unavailable["exits.by_reason"];
    assert!(why.contains("sysctl kernel.perf_event_paranoid=2"), "{why}");

    fs::write(PARANOIA, "2").unwrap();
    command.args(["--log-level", "debug"]);
    for (capabilities, is_sampled) in [("cap_perfmon+ep", true), ("cap_perfmon,cap_bpf+ep", false)]
    {
        guests::run(tool("setcap").arg(capabilities).arg(scratch.path("turnstile")));
        let log = run(&mut command).stderr;
        assert_eq!(log.contains("exits are sampled"), is_sampled, "{log}");
        assert_eq!(reason(&scratch.typed_stats().phases[0].stats, "cpuid"), 100);
    }
}

#[test]
fn without_privileges_the_total_is_counted_and_the_rest_is_explained() {
    let scratch = Scratch::new();
    let mut command = as_nobody(&scratch, &[provoke(Cpuid, 1000), provoke(FirstTouch, 4096)]);
    let console = run(command.args(["--stats", "--shared-memory"]));

    let stats = scratch.typed_stats();
    assert!(stats.exits.total > Some(1000) && stats.sources["exits.total"] == "kvm_stats");
    assert_eq!((&stats.exits.by_reason, &stats.ept_violations), (&None, &None));
    assert!(stats.unavailable["ept_violations"].contains("CAP_PERFMON"), "{:?}", stats.unavailable);
    assert!(
        console.stderr.contains("Not counted") && console.stderr.contains("CAP_PERFMON"),
        "{}",
        console.stderr
    );
    // Nor do huge pages behind shared memory need any.
    assert_eq!(stats.phases[1].stats.kvm.as_ref().unwrap()["pf_taken"], 8);
}

#[test]
fn no_sample_is_lost_while_the_control_thread_is_kept_from_running() {
    const EXITS: u64 = 40_000;
    let scratch = Scratch::new();
    // A full pipe holds the guest at its first byte, until the thread that empties the ring is stopped.
    let (console, mut full) = io::pipe().unwrap();
    full.write_all(&vec![b'\n'; fcntl_getpipe_size(&full).unwrap()]).unwrap();
    let mut command =
        scratch.vm(&[Step::Hello, provoke(Cpuid, EXITS), provoke(Cpuid, 100), Step::Wait]);
    let vm = Process::spawn_with(command.args(["--counters", "timed"]), Stdio::piped(), full);
    let control = eventually("the VM has started", || threads_named(&vm, "control").pop());
    wait_until_at_rest(&vm);
    let mut lines = BufReader::new(console).lines();
    assert!(while_stopped(control, || lines.any(|line| line.unwrap().ends_with("waiting"))));
    resume(vm);

    let stats = scratch.typed_stats();
    assert_eq!(stats.exits.lost_samples, Some(0));
    assert_eq!([0, 1].map(|index| reason(&stats.phases[index].stats, "cpuid")), [EXITS, 100]);
    assert_eq!(stats.exits.total, Some(stats.kvm.as_ref().unwrap()["exits"]));
}

/// Stops one thread of a child alone, as only a debugger can.
fn while_stopped<T>(thread: i32, work: impl FnOnce() -> T) -> T {
    // SAFETY: none of the requests below takes an address or data.
    let ask = |request| assert_eq!(unsafe { libc::ptrace(request, thread, 0_usize, 0_usize) }, 0);
    ask(libc::PTRACE_SEIZE);
    ask(libc::PTRACE_INTERRUPT);
    // SAFETY: a null status is not written.
    assert_eq!(unsafe { libc::waitpid(thread, ptr::null_mut(), libc::__WALL) }, thread);
    let result = work();
    ask(libc::PTRACE_DETACH);
    result
}
