//! The task API, call by call.

use std::fs;

use rustix::time::{ClockId, clock_gettime, clock_settime};
use turnstile_lab::{Process, Terminal, eventually};

use crate::daemon::Daemon;

#[test]
fn a_container_is_entered_paused_measured_and_killed_with_its_events_in_order() {
    let mut daemon = Daemon::start_at_level("debug");
    let mut events = Process::spawn(&mut daemon.command(&["events"]));
    let flags = ["--memory-limit", "100000000", "--env", "PASSWORD=swordfish"];
    daemon.detach("c.1", &flags, "echo first > /note; exec sleep 1000");
    assert!(fs::exists("/run/turnstile/c_1.sock").unwrap());
    let (vm, _) = daemon.task("c.1");
    assert_eq!(fs::read_to_string(format!("/proc/{vm}/cgroup")).unwrap(), "0::/default/c.1\n");

    let output = daemon.exec("c.1", "cat /note; echo err >&2; exit 4").assert_code(4);
    assert_eq!((&*output.stdout, &*output.stderr), ("first\n", "err\n"));
    daemon.ctr(&["task", "pause", "c.1"]);
    assert_eq!(daemon.task("c.1").1, "PAUSED");
    daemon.ctr(&["task", "resume", "c.1"]);
    assert_eq!(daemon.ctr(&["task", "ps", "c.1"]).lines().count(), 2);
    let metrics = daemon.ctr(&["task", "metrics", "--format", "json", "c.1"]);
    assert!(metrics.contains("\"usage_limit\": 99999744"), "{metrics}");
    daemon.exec("c.1", "exec tail /dev/zero").assert_code(137);
    let checkpoint =
        Process::run(&mut daemon.command(&["task", "checkpoint", "c.1"])).assert_code(1);
    assert!(checkpoint.stderr.contains("not implemented"), "{}", checkpoint.stderr);

    daemon.ctr(&["task", "kill", "--signal", "KILL", "c.1"]);
    eventually("it has stopped", || (daemon.task("c.1").1 == "STOPPED").then_some(()));
    let deleted = Process::run(&mut daemon.command(&["task", "delete", "c.1"]));
    assert!(deleted.stderr.contains("exit code 137"), "{deleted:?}");
    let topics = "create start exec-added exec-started exit paused resumed oom exit exit delete";
    for topic in topics.split(' ') {
        events.wait_for(&format!("/tasks/{topic} "));
    }
    let log = [
        "request: Create ",
        "boots the VM c.1 with {",
        "level=debug msg=\"vm: turnstile_",
        "done: Create ",
        "done: Exec id=c.1 exec_id=e",
        "failed: Checkpoint id=c.1 exec_id=: checkpoints are not implemented",
        "done: Kill signal=9 all=false id=c.1",
        "done: Delete id=c.1",
    ];
    for text in log {
        assert!(!daemon.wait_for_log(text).contains("swordfish"));
    }
    daemon.assert_nothing_is_left();
}

#[test]
fn input_ends_and_all_output_arrives_before_the_exit_on_each_kind_of_root() {
    let daemon = Daemon::start();
    for (kind, mount) in [("fs", "virtiofs"), ("fs-dax", "dax=always"), ("blk", "ext4")] {
        let flags = ["--rm", "--annotation", &format!("io.turnstile.rootfs={kind}")];
        let script =
            "grep ' / ' /proc/mounts >&2; cat > /copy; cat /copy; head -c 3000000 /dev/zero";
        let mut run = Process::spawn(&mut daemon.run(kind, &flags, script));
        run.wait_for_stderr(mount);
        run.send("typed");
        run.close_stdin();
        let stdout = run.finish().assert_code(0).stdout;
        assert!(
            stdout.starts_with("typed") && stdout.len() == 3_000_005,
            "{kind}: {}",
            stdout.len()
        );
    }
    daemon.assert_nothing_is_left();
}

#[test]
fn a_container_and_a_process_in_it_can_each_have_a_terminal() {
    let daemon = Daemon::start();
    let script =
        "until [ \"$(stty size)\" = '33 101' ]; do sleep 0.1; done; tty; read code; exit $code";
    let commands = [
        daemon.run("tty", &["--rm", "--tty"], script),
        daemon.command(&["task", "exec", "--tty", "--exec-id", "e", "tty", "sh", "-c", script]),
    ];
    let [first, second] = commands.map(|mut command| {
        let terminal = Terminal::open();
        terminal.resize(33, 101);
        let mut process = Process::spawn_on(&terminal, &mut command);
        process.wait_for("/dev/pts/");
        (process, terminal)
    });
    for ((mut process, _terminal), code) in [(second, 5), (first, 6)] {
        process.send(format!("{code}\r"));
        process.finish().assert_code(code);
    }
    daemon.assert_nothing_is_left();
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_containers_clock_follows_the_hosts() {
    const HOUR: i64 = 3600;
    // These tests always run on the emulated host, whose clock is their own.
    let step = |seconds| {
        let mut time = clock_gettime(ClockId::Realtime);
        time.tv_sec += seconds;
        clock_settime(ClockId::Realtime, time).unwrap();
        time.tv_sec
    };
    let daemon = Daemon::start();
    let script =
        "date +%s; read goal; until [ $(date +%s) -ge $goal ]; do sleep 0.2; done; date +%s.";
    let before = clock_gettime(ClockId::Realtime).tv_sec;
    let mut run = Process::spawn(&mut daemon.run("clock", &["--rm"], script));
    let first: i64 = run.wait_for("\n").parse().unwrap();
    let goal = step(HOUR);
    run.send(format!("{goal}\n"));
    let second: i64 = run.wait_for(".").parse().unwrap();
    let after = step(-HOUR) + HOUR;
    assert!([before, first, goal - HOUR, goal, second, after].is_sorted());
    run.finish().assert_code(0);
    daemon.assert_nothing_is_left();
}
