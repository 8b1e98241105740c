//! `turnstile exec`, and detached Linux guests.

use std::process::Command;

use turnstile_lab::{Output, Process, Signal, Terminal};

use crate::guests::Tree;
use crate::shell;

fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile"));
    command.args(args);
    command
}

#[track_caller]
fn run(args: &[&str]) -> Output {
    Process::run(&mut command(args))
}

#[test]
fn an_idle_detached_guest_runs_commands_as_docker_would_and_shuts_down_cleanly() {
    let root = Tree::new();
    let started = Process::run(command(&["--detach", "--id", "idle", "--rootfs"]).arg(root.path()));
    assert_eq!(started.assert_code(0).stdout, "idle\n");

    let script = "cat; echo $A $PWD $(id -u); echo error >&2; exit 3";
    let mut exec = Process::spawn(&mut command(&[
        "exec", "-e", "A=b", "-w", "/bin", "-u", "7", "idle", "sh", "-c", script,
    ]));
    exec.wait_for("\n");
    let output = exec.finish().assert_code(3);
    assert_eq!((&*output.stdout, &*output.stderr), ("b /bin 7\n", "error\n"));
    assert!(
        run(&["exec", "idle", "--", "gone"]).assert_code(127).stderr.contains("cannot run gone")
    );
    run(&["exec", "idle", "--", "/bin"]).assert_code(126);
    assert!(
        run(&["exec", "idle", "-w", "/gone", "--", "true"])
            .assert_code(125)
            .stderr
            .contains("--workdir")
    );

    // What a command leaves running neither holds `exec` up nor dies of its next line of output.
    let script =
        "(until [ -e /go ]; do sleep 0.2; done; echo late; echo late; touch /lived) & seq 20000";
    assert_eq!(
        run(&["exec", "idle", "sh", "-c", script]).assert_code(0).stdout.lines().count(),
        20000
    );
    run(&["exec", "idle", "sh", "-c", "touch /go; until [ -e /lived ]; do sleep 0.2; done"])
        .assert_code(0);

    let mut cat = Process::spawn(&mut command(&["exec", "idle", "-i", "--", "cat"]));
    cat.send("input\0");
    cat.wait_for("input\0");
    cat.signal(Signal::TERM);
    cat.finish().assert_code(143);

    let terminal = Terminal::open();
    terminal.resize(33, 101);
    let before = terminal.settings();
    let mut sh = Process::spawn_on(&terminal, &mut command(&["exec", "-it", "idle", "sh"]));
    sh.wait_for(" # ");
    sh.send("stty size; exit 7\r");
    sh.wait_for("33 101\r\n");
    sh.finish().assert_code(7);
    assert_eq!(terminal.settings(), before);

    let mut last =
        Process::spawn(&mut command(&["exec", "idle", "sh", "-c", "echo ready; exec sleep 1000"]));
    last.wait_for("ready");
    assert_eq!(run(&["stop", "idle"]).assert_code(0).stdout, "idle\n");
    last.finish().assert_code(143);
    assert!(run(&["ps", "-a"]).stdout.contains("Exited (0)"));
}

#[test]
#[ignore = "it boots Linux four times; `scripts/test --long` runs it"]
fn a_command_lends_exec_its_settings_is_killed_by_stop_and_fails_a_detached_start() {
    let root = Tree::new();
    let script = "trap 'echo term' TERM; echo out; echo error >&2; while :; do sleep 0.2; done";
    let mut attached = Process::spawn(&mut shell(
        root.path(),
        &["--id", "attached", "-e", "A=b", "-w", "/bin"],
        script,
    ));
    attached.wait_for("out\n");
    assert_eq!(
        run(&["exec", "attached", "sh", "-c", "echo $A $PWD"]).assert_code(0).stdout,
        "b /bin\n"
    );
    run(&["stop", "-t", "3", "attached"]).assert_code(0);
    let output = attached.finish().assert_code(137);
    assert_eq!((&*output.stdout, &*output.stderr), ("out\nterm\n", "error\n"));

    let mut job =
        shell(root.path(), &["--detach", "--id", "job"], "echo out; echo error >&2; exit 5");
    let started = Process::run(&mut job).assert_code(0);
    assert_eq!((&*started.stdout, &*started.stderr), ("job\n", ""));
    let log = run(&["logs", "-f", "job"]).assert_code(0);
    assert_eq!((&*log.stdout, &*log.stderr), ("out\n", "error\n"));
    assert!(run(&["ps", "-a"]).stdout.contains("Exited (5)"));

    let missing =
        Process::run(&mut crate::turnstile(root.path(), &["--detach"], &["gone"])).assert_code(127);
    assert!(missing.stdout.is_empty() && missing.stderr.contains("cannot run gone"), "{missing:?}");
    let mut no_root = command(&["--detach", "--cmdline", "rootfstype=ext4", "--rootfs"]);
    let stderr = Process::run(no_root.arg(root.path())).assert_code(125).stderr;
    assert!(stderr.contains("before it was up; the guest's last messages:"), "{stderr}");
}
