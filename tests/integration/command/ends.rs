//! Exit statuses, signals and time limits.

use std::io::{self, Read};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use turnstile::Stats;
use turnstile::stats::CommandEnd;
use turnstile_lab::{Process, Signal, eventually};

use crate::guests::{Image, Tree, kernel, run, tool};
use crate::{shell, turnstile};

#[test]
fn a_program_that_is_missing_or_cannot_be_run_has_the_shells_status() {
    let root = Tree::new();
    for (program, status, cause) in [("nothing", 127, "No such file"), ("/etc", 126, "Permission")]
    {
        let output = Process::run(&mut turnstile(root.path(), &[], &[program])).assert_code(status);
        assert!(output.stderr.starts_with(&format!("turnstile: cannot run {program}: {cause}")));
        assert_eq!((output.stdout.len(), output.stderr.lines().count()), (0, 1));
    }
}

#[test]
fn with_a_command_every_mistake_is_125() {
    let root = Tree::new();
    let mistakes: [(&[&str], &str); 7] = [
        (&["--cpus", "0"], "--cpus"),
        (&["--no-such-flag"], "--no-such-flag"),
        (&["--env", "=x"], "--env"),
        (&["--initrd", "/etc/passwd"], "--initrd replaces"),
        (&["--share", "a=/etc,at=relative"], "at=relative"),
        (&["--net", "tap=absent"], "ip tuntap add absent"),
        (&["--workdir", "/absent"], "--workdir /absent: No such file"),
    ];
    for (flags, hint) in mistakes {
        let output = Process::run(&mut turnstile(root.path(), flags, &["true"])).assert_code(125);
        assert!(output.stderr.contains(hint), "{}", output.stderr);
    }
}

#[test]
fn a_failed_boot_shows_the_guests_last_messages() {
    let dir = tempfile::tempdir().unwrap();
    let without_vsock = kernel::without_module(dir.path(), "vmw_vsock_virtio_transport");
    let blank = Image::blank(1 << 20);
    let good = Tree::new().ext4();
    let cases: [(_, &[&str], _); 2] = [
        (&blank, &[], "holds no ext4"),
        (&good, &["--kernel", without_vsock.to_str().unwrap()], "CONFIG_VIRTIO_VSOCKETS"),
    ];
    for (root, flags, reason) in cases {
        let output = Process::run(&mut turnstile(root, flags, &["true"])).assert_code(125);
        assert!(output.stderr.contains("before the command started"), "{}", output.stderr);
        assert!(output.stderr.contains(reason) && output.stdout.is_empty(), "{output:?}");
    }
    good.assert_clean_ext4();
}

#[test]
fn a_signal_during_the_boot_shows_them_too() {
    let root = Tree::new();
    let lines = tempfile::NamedTempFile::new().unwrap();
    let never_boots = "earlyprintk=ttyS0 loglevel=7 rdinit=/absent root=/dev/absent rootwait";
    let flags = ["--cmdline", never_boots, "--stats-lines", lines.path().to_str().unwrap()];
    let mut vm = Process::spawn(&mut turnstile(root.path(), &flags, &["true"]));
    eventually("the guest has printed", || {
        let text = fs::read_to_string(&lines).ok()?;
        let stats: Stats = serde_json::from_str(text.lines().last()?).ok()?;
        (stats.exits.to_vmm["io"] > 2000).then_some(())
    });
    vm.signal(Signal::TERM);
    let stderr = vm.finish().assert_code(128 + libc::SIGTERM).stderr;
    assert!(stderr.contains("before the command started; the guest's last messages"), "{stderr}");
}

#[test]
fn a_panic_under_the_command_is_not_the_commands_status() {
    let root = Tree::new();
    let mut vm =
        Process::spawn(&mut shell(root.path(), &[], "read _; echo c > /proc/sysrq-trigger"));
    vm.send("\n");
    let stderr = vm.finish().assert_code(125).stderr;
    assert!(stderr.contains("kernel panicked") && stderr.contains("sysrq"), "{stderr}");
}

#[test]
fn signals_reach_the_command_and_one_that_kills_it_is_its_status() {
    let root = Tree::new();
    // A shell that gets a signal just before it blocks runs the trap only when it wakes again.
    let script =
        "trap 'echo usr1' USR1; trap 'echo int' INT; echo ready; while :; do read -t 1 _; done";
    let mut vm = Process::spawn(&mut shell(root.path(), &[], script));
    vm.wait_for("ready");
    for (signal, name) in [(Signal::USR1, "usr1"); 4].into_iter().chain([(Signal::INT, "int")]) {
        vm.signal(signal);
        vm.wait_for(name);
    }
    vm.signal(Signal::TERM);
    assert_eq!(vm.finish().assert_code(128 + libc::SIGTERM).stderr, "");
}

#[test]
fn a_command_that_ignores_signals_is_killed_by_three_and_its_disk_is_left_clean() {
    let root = Tree::new().ext4();
    let script = "trap '' HUP INT TERM; echo kept > /note; echo ready; exec sleep 1000";
    let mut vm = Process::spawn(&mut shell(&root, &[], script));
    vm.wait_for("ready");
    for signal in [Signal::HUP, Signal::INT, Signal::TERM] {
        vm.signal(signal);
    }
    vm.finish().assert_code(128 + libc::SIGKILL);
    root.assert_clean_ext4();
    assert_eq!(root.read("/note"), "kept\n");
}

#[test]
fn a_timeout_kills_the_command_and_says_so() {
    let root = Tree::new();
    let (stderr, end) =
        killed(&root, &["--timeout", "1s", "--stop-timeout", "9"], "trap '' TERM; exec sleep 1000");
    assert!(stderr.contains("--timeout"), "{stderr}");
    assert_eq!((&*end.cause, end.code, end.signal), ("timeout", None, Some(9)));
}

/// The stderr and the statistics of a script whose run has status 137.
#[track_caller]
fn killed(root: &Tree, flags: &[&str], script: &str) -> (String, CommandEnd) {
    let json = tempfile::NamedTempFile::new().unwrap();
    let flags = [flags, &["--stats-json", json.path().to_str().unwrap()]].concat();
    let stderr = Process::run(&mut shell(root.path(), &flags, script)).assert_code(137).stderr;
    let stats: Stats = serde_json::from_slice(&fs::read(&json).unwrap()).unwrap();
    (stderr, stats.end.unwrap().command.unwrap())
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn an_exit_a_signal_and_a_lack_of_memory_can_be_told_apart() {
    const HOG: &str = "dd if=/dev/zero of=/dev/null bs=1G count=1";
    let root = Tree::new();
    let small = ["--memory", "160M", "--cmdline", "sysctl.vm.overcommit_memory=1"];

    let (stderr, end) = killed(&root, &[], "exit 137");
    assert_eq!((&*stderr, &*end.cause, end.code, end.signal), ("", "exit", Some(137), None));

    // An earlier victim of the kernel's does not make this one.
    let (stderr, end) = killed(&root, &small, &format!("{HOG}; kill -9 $$"));
    assert_eq!((&*end.cause, end.signal, end.oom_kills), ("signal", Some(9), Some(1)));
    assert!(stderr.contains("SIGKILL") && stderr.contains("killed 1 program"), "{stderr}");

    let (stderr, end) = killed(&root, &small, &format!("exec {HOG}"));
    assert_eq!((&*end.cause, end.code, end.signal), ("out_of_memory", None, Some(9)));
    assert!((20 << 20..160 << 20).contains(&end.peak_memory_bytes.unwrap()), "{end:?}");
    assert!(stderr.contains("ran out of memory") && stderr.contains("--memory"), "{stderr}");
}

#[test]
fn after_a_sigterm_to_every_process_a_slow_writer_still_saves_its_data() {
    let root = Tree::new();
    let script = "(trap 'sleep 6; echo saved > /note; exit' TERM; echo ready; \
                   while :; do sleep 0.1; done) 2> /dev/null & wait";
    let mut vm = Process::spawn(&mut shell(root.path(), &[], script));
    vm.wait_for("ready");
    assert_eq!(vm.signal_with_children(Signal::TERM), 1);
    assert_eq!(vm.finish().assert_code(128 + libc::SIGTERM).stderr, "");
    assert_eq!(fs::read_to_string(root.path().join("note")).unwrap(), "saved\n");
}

#[test]
fn a_second_signal_cuts_the_shutdown_that_follows_a_sigterm() {
    let root = Tree::new();
    // The leftover gets SIGTERM once the command has died, and then takes its time.
    let script = "(trap 'sleep 1; echo stopping; sleep 9999' TERM; echo ready; \
                   while :; do sleep 0.1; done) & wait";
    let mut vm = Process::spawn(&mut shell(root.path(), &["--stop-timeout", "1h"], script));
    vm.wait_for("ready");
    vm.signal(Signal::TERM);
    vm.wait_for("stopping");
    vm.signal(Signal::TERM);
    assert!(vm.finish().assert_code(143).stderr.contains("the VM was stopped"));
}

#[test]
fn a_last_sync_that_fails_is_status_125_with_the_cause() {
    let host_disk = tempfile::tempdir().unwrap();
    mount("tmpfs", host_disk.path(), "tmpfs", MountFlags::empty(), c"size=8M").unwrap();
    let image = host_disk.path().join("image");
    let original = Tree::new().ext4();
    run(tool("cp").arg("--sparse=always").arg(&original).arg(&image));
    let output = Process::run(&mut shell(&image, &[], "head -c 8000000 /dev/zero > /data"));
    unmount(host_disk.path(), UnmountFlags::DETACH).unwrap();

    let stderr = output.assert_code(125).stderr;
    assert!(stderr.contains("could not write all its data: cannot sync /"), "{stderr}");
    assert!(stderr.contains("disk0 failed on the host: No space left"), "{stderr}");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_timeout_ends_a_run_whose_output_nobody_reads_but_spares_one_that_was_in_time() {
    let root = Tree::new();
    let (mut slow, stdout) = io::pipe().unwrap();
    let mut command = shell(
        root.path(),
        &["--timeout", "10s", "--stop-timeout", "5"],
        "head -c 300000 /dev/zero; echo done >&2",
    );
    let mut in_time = Process::spawn_with(&mut command, Stdio::null(), stdout);
    in_time.wait_for_stderr("done");

    // This takes longer than the first one's timeout and all its grace.
    let (_unread, both) = io::pipe().unwrap();
    let mut command = turnstile(root.path(), &["--timeout", "1s", "--stop-timeout", "5"], &["yes"]);
    let mut late = command.stdout(both.try_clone().unwrap()).stderr(both).spawn().unwrap();
    assert_eq!(eventually("it gives up", || late.try_wait().unwrap()).code(), Some(137));
    thread::sleep(Duration::from_secs(5));

    assert_eq!(slow.read_to_end(&mut Vec::new()).unwrap(), 300_000);
    in_time.finish().assert_code(0);
}

#[test]
fn a_share_that_is_full_is_status_125_under_an_images_own_init_too() {
    let host_disk = tempfile::tempdir().unwrap();
    mount("tmpfs", host_disk.path(), "tmpfs", MountFlags::empty(), c"size=64K").unwrap();
    let job = "#!/bin/sh\nhead -c 200000 /dev/zero > /mnt/data\npoweroff -f\n";
    let root = Tree::new().with_executable("sbin/init", job).ext4();
    let share = format!("out={},at=/mnt,writeback", host_disk.path().display());
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_turnstile"));
    let output = Process::run(command.arg("--rootfs").arg(&root).args(["--share", &share]));
    unmount(host_disk.path(), UnmountFlags::DETACH).unwrap();

    let stderr = output.assert_code(125).stderr;
    assert!(stderr.contains("a write to the share out failed on the host"), "{stderr}");
}
