//! Every way out: its status, its reason, and the terminal that it leaves.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{io, thread};

use turnstile_bare::step::{Amount, Connect, Ending, Provocation, Provoke};
use turnstile_bare::{Step, peer};
use turnstile_lab::{Output, Process, Signal, Terminal, eventually};

use crate::support::*;

/// More than a socket's default buffer holds, and less than the guest can always send with nobody
/// reading: its window of 256 KiB, and the first 128 KiB for which the device returns credit.
const VSOCK_BYTES: u64 = 390_000;

/// Runs `command` on a terminal, which must be as it was afterwards. `Process::finish` checks that
/// no child outlives it.
#[track_caller]
fn on_terminal(command: &mut Command, interact: impl FnOnce(&mut Process)) -> Output {
    let terminal = Terminal::open();
    let before = terminal.settings();
    let mut vm = Process::spawn_on(&terminal, command);
    interact(&mut vm);
    let output = vm.finish();
    assert_eq!(terminal.settings(), before);
    output
}

/// Ends a guest that pays no attention to its power button or its input.
#[track_caller]
fn assert_stopped(status: i32, stop: impl FnOnce(&mut Process)) {
    let scratch = Scratch::new();
    let mut command = scratch.vm_with(DISK, &[read(0, 512), Step::Idle]);
    let output = on_terminal(command.args(["--stop-timeout", "2"]), |vm| {
        vm.wait_for("idle");
        stop(vm);
    });
    let stderr = output.assert_code(status).stderr;
    assert!(stderr.contains("stopped"), "{stderr}");
    assert_eq!(scratch.stats()["end"]["reason"], "signal");
    assert_eq!(scratch.disk_counter("requests"), 1);
}

#[test]
fn the_guests_four_ways_to_end_can_be_told_apart() {
    for (by, status, reason, message) in [
        (Ending::PowerOff, 0, "poweroff", ""),
        (Ending::Reset, 0, "reboot", ""),
        (Ending::Panic, 1, "panic", "panicked"),
        (Ending::TripleFault, 1, "triple_fault", "triple fault"),
    ] {
        let scratch = Scratch::new();
        let output = on_terminal(scratch.vm(&[end(by)]).args(["--cpus", "2"]), |_| ());
        let stderr = output.assert_code(status).stderr;
        assert!(stderr.contains(message) && stderr.is_empty() == message.is_empty(), "{stderr}");
        assert_eq!(scratch.stats()["end"]["reason"], reason);
    }
}

#[test]
fn sigint_stops_a_guest_that_ignores_the_button() {
    assert_stopped(130, |vm| vm.signal(Signal::INT));
}

#[test]
fn sigterm_stops_a_guest_that_ignores_the_button() {
    assert_stopped(143, |vm| vm.signal(Signal::TERM));
}

#[test]
fn after_two_signals_the_status_is_the_firsts() {
    for (first, status) in [(Signal::HUP, 129), (Signal::QUIT, 131), (Signal::USR1, 138)] {
        assert_stopped(status, |vm| {
            vm.signal(first);
            vm.signal(Signal::TERM);
        });
    }
}

#[test]
fn the_escape_key_and_q_ends_the_run() {
    assert_stopped(130, |vm| vm.send("\x1dq"));
}

#[test]
fn the_escape_key_and_k_ends_it_even_behind_unread_input() {
    assert_stopped(130, |vm| vm.send("x".repeat(2000) + "\x1dk"));
}

#[test]
fn a_guest_that_powers_off_after_a_signal_ends_well() {
    let scratch = Scratch::new();
    let mut vm = start_until_waiting(&mut scratch.vm(&[Step::Wait, end(Ending::PowerOff)]));
    vm.signal(Signal::TERM);
    assert_eq!(resume(vm).stderr, "");
    assert_eq!(scratch.stats()["end"]["reason"], "poweroff");
}

#[test]
fn a_guest_may_take_longer_than_five_seconds_to_shut_down() {
    let scratch = Scratch::new();
    let steps = [Step::Wait, write(0, 512, 7), end(Ending::PowerOff)];
    let mut vm = start_until_waiting(&mut scratch.vm_with(DISK, &steps));
    vm.signal(Signal::TERM);
    thread::sleep(Duration::from_secs(7));
    assert_eq!(resume(vm).stderr, "");
    assert_eq!(scratch.read(DISK)[..512], [7; 512]);
}

#[test]
fn a_second_signal_does_not_wait_for_the_stop_timeout() {
    let scratch = Scratch::new();
    let mut vm = start_until_waiting(scratch.vm(&[Step::Wait]).args(["--stop-timeout", "1h"]));
    vm.signal(Signal::INT);
    vm.signal(Signal::TERM);
    vm.finish().assert_code(130);
}

#[test]
fn every_helper_outlives_a_sigterm_to_all_processes() {
    let scratch = Scratch::new();
    let steps = [Step::Wait, Step::Mount(Default::default()), end(Ending::PowerOff)];
    let mut vm = start_until_waiting(&mut scratch.crowded_vm(&steps));
    // The file server, the socket's cleaner and the writer of the statistics.
    assert_eq!(vm.signal_with_children(Signal::TERM), 3);
    assert_eq!(resume(vm).stderr, "");
    assert_eq!(scratch.stats()["end"]["reason"], "poweroff");
    assert!(!scratch.path("vsock").exists());
}

#[test]
fn the_last_runs_statistics_do_not_survive_a_failed_start_or_sigkill() {
    let scratch = Scratch::new();
    let names = || scratch.path("").read_dir().unwrap().count();
    let without_statistics = names();
    for mistake in [["--disk", "gone"], ["--cpus", "many"]] {
        run(&mut scratch.vm(&[]));
        assert_eq!(names(), without_statistics + 1);
        assert_refused(scratch.vm(&[]).args(mistake), &[mistake[0]]);
        assert_eq!(names(), without_statistics, "{mistake:?}");
    }
    run(&mut scratch.vm(&[]));
    let mut vm = start_until_waiting(&mut scratch.vm(&[Step::Wait]));
    vm.signal(Signal::KILL);
    vm.finish();
    assert_eq!(names(), without_statistics);

    // What the flags cannot be checked against is not removed on a guess.
    assert_refused(scratch.turnstile().args(["--stats-json", DISK, "--disks"]), &["--disks"]);
    assert_eq!(scratch.read(DISK).len(), DISK_BYTES);
}

#[test]
fn statistics_go_through_a_link_and_keep_the_files_mode() {
    let scratch = Scratch::new();
    scratch.write("private", "old");
    fs::set_permissions(scratch.path("private"), Permissions::from_mode(0o600)).unwrap();
    symlink("private", scratch.path("stats.json")).unwrap();
    run(&mut scratch.vm(&[]));
    assert_eq!(scratch.stats()["format"], 1);
    assert!(scratch.path("stats.json").is_symlink());
    assert_eq!(scratch.path("private").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn statistics_do_not_follow_a_link_that_replaces_their_directory_during_the_run() {
    let scratch = Scratch::new();
    for name in ["out", "elsewhere"] {
        fs::create_dir(scratch.path(name)).unwrap();
    }
    symlink("out/result", scratch.path("stats.json")).unwrap();
    let vm = start_until_waiting(&mut scratch.vm(&[Step::Wait]));
    fs::rename(scratch.path("out"), scratch.path("moved")).unwrap();
    symlink("elsewhere", scratch.path("out")).unwrap();
    resume(vm);
    assert!(scratch.path("moved/result").exists() && !scratch.path("elsewhere/result").exists());
}

/// Starts a guest that sends [`VSOCK_BYTES`] and powers off, and returns once it has.
fn send_and_power_off(scratch: &Scratch, stop_timeout: &str) -> (Process, UnixStream) {
    let send = Step::Send(Amount { bytes: VSOCK_BYTES });
    let steps = [Step::Connect(Connect::default()), send, end(Ending::PowerOff)];
    let listener = peer::listen_beside(&scratch.path(""), "vsock").unwrap();
    let mut command = scratch.vm(&steps);
    command.args(["--vsock", "vsock", "--stop-timeout", stop_timeout]);
    command.args(["--stats-lines", "lines", "--stats-interval", "20ms"]);
    // The socket then keeps its default buffer, however high `net.core.wmem_max` is.
    fail_system_calls(&mut command, &[libc::SYS_setsockopt], libc::EPERM);
    let vm = Process::spawn(&mut command);
    let socket = peer::accept(listener).unwrap();
    eventually("the guest has ended", || {
        String::from_utf8(scratch.read("lines")).unwrap().contains("poweroff").then_some(())
    });
    assert!(rustix::io::ioctl_fionread(&socket).unwrap() < VSOCK_BYTES);
    (vm, socket)
}

#[test]
fn all_that_a_guest_sent_before_it_powered_off_reaches_a_slow_reader() {
    let scratch = Scratch::new();
    let (vm, socket) = send_and_power_off(&scratch, "1ms");
    peer::take(&socket, VSOCK_BYTES).unwrap();
    assert_eq!(vm.finish().assert_code(0).stderr, "");
}

#[test]
fn a_signal_gives_up_on_a_vsock_reader_and_says_what_is_lost() {
    let scratch = Scratch::new();
    let (mut vm, mut socket) = send_and_power_off(&scratch, "100ms");
    vm.signal(Signal::TERM);
    let stderr = vm.finish().assert_code(143).stderr;
    let lost = VSOCK_BYTES - io::copy(&mut socket, &mut io::sink()).unwrap();
    assert!(stderr.contains(&format!(" {lost} bytes that the guest sent by vsock")), "{stderr}");
}

#[test]
fn two_vms_leave_their_terminal_as_it_was_whichever_ends_first() {
    for first_to_end in [0, 1] {
        let scratch = Scratch::new();
        let terminal = Terminal::open();
        let before = terminal.settings();
        let start = |_| {
            let mut command = scratch.vm(&[Step::Idle]);
            command.args(["--stop-timeout", "1ms"]);
            let mut vm = Process::spawn_with(&mut command, terminal.device(), Stdio::piped());
            vm.wait_for("idle");
            vm
        };
        let mut vms: Vec<_> = (0..2).map(start).collect();
        vms.rotate_left(first_to_end);
        for mut vm in vms {
            eventually("the terminal is raw", || terminal.is_raw().then_some(()));
            vm.signal(Signal::TERM);
            vm.finish().assert_code(143);
        }
        assert_eq!(terminal.settings(), before);
    }
}

#[test]
fn a_wrong_configuration_is_status_2() {
    let scratch = Scratch::new();
    on_terminal(&mut scratch.vm_with("gone", &[]), |_| ()).assert_code(2);
    assert_refused(scratch.vm(&[]).arg("--disks"), &["--disks"]);
    assert_refused(scratch.turnstile().args(["--disk", DISK]), &["--kernel"]);
}

#[test]
fn a_failure_of_the_host_is_status_125() {
    let scratch = Scratch::new();
    let mut vm = scratch.vm(&[]);
    fail_system_calls(&mut vm, &[libc::SYS_eventfd2], libc::EMFILE);
    let stderr = on_terminal(&mut vm, |_| ()).assert_code(125).stderr;
    assert!(stderr.contains("Too many open files"), "{stderr}");
}

#[test]
fn statistics_count_the_exits_that_the_guest_causes() {
    let scratch = Scratch::new();
    let after = |by, count| {
        run(&mut scratch.vm(&[Step::Provoke(Provoke { by, count, ..Provoke::default() })]));
        scratch.stats()
    };
    for (by, kind) in [(Provocation::PortWrite, "io"), (Provocation::MmioRead, "mmio")] {
        let few = after(by, 1);
        let many = after(by, 501);
        let served = |stats: &serde_json::Value| stats["exits"]["to_vmm"][kind].as_u64().unwrap();
        assert_eq!(served(&many) - served(&few), 500, "{kind}");
        assert!(many["exits"]["total"].as_u64().unwrap() >= served(&many), "{many}");
        assert_eq!(many["format"], 1);
    }
}

#[test]
fn what_cannot_be_counted_is_null_with_a_reason() {
    let scratch = Scratch::new();
    run(&mut scratch.vm(&[]));
    let stats = scratch.stats();
    for key in ["exits.total", "exits.by_reason", "ept_violations"] {
        let value = stats.pointer(&format!("/{}", key.replace('.', "/"))).expect(key);
        assert_eq!(value.is_null(), stats["unavailable"][key].is_string(), "{key} in {stats}");
    }
}

#[test]
fn the_table_of_statistics_goes_to_stderr() {
    let console = run(Scratch::new().vm_with(DISK, &[read(0, 8192)]).arg("--stats"));
    assert!(console.stderr.contains("8.00 KiB"), "{}", console.stderr);
    assert_eq!(turnstile_bare::lines(&console.stdout).count(), console.stdout.lines().count());
}

#[test]
fn a_bad_place_for_statistics_is_refused_before_the_run() {
    let scratch = Scratch::new();
    for path in ["gone/stats.json", DISK] {
        let mut vm = scratch.turnstile();
        vm.args(["--kernel", KERNEL, "--disk", DISK, "--stats-json", path]);
        assert_refused(&mut vm, &["--stats-json", path]);
    }
    assert_eq!(scratch.read(DISK).len(), DISK_BYTES);
}
