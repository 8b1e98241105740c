//! `--detach`, `ps`, `logs` and `stop`, for an ordinary user.

use std::fs;

use rustix::process::{Pid, kill_process};
use turnstile_bare::Step;
use turnstile_bare::step::Ending;
use turnstile_lab::{Process, Signal, Terminal, eventually};

use crate::support::*;

#[test]
fn a_detached_vm_is_listed_logged_and_stopped() {
    let user = User::new();
    user.detach(
        user.scratch.vm(&[Step::Hello, Step::Wait]).args(["--cpus", "2"]),
        "one",
        "waiting\n",
    );
    let vm = &user.vms()[0];
    assert_eq!(
        (&vm["id"], &vm["state"], &vm["cpus"]),
        (&"one".into(), &"running".into(), &2.into())
    );
    let table = user.run(&["ps"]).assert_code(0).stdout;
    assert!(table.starts_with("ID ") && table.contains("\none   Up "), "{table}");
    assert_eq!(user.run(&["logs", "--tail", "1", "one"]).assert_code(0).stdout, "waiting\n");
    let stderr = user.run(&["exec", "one", "true"]).assert_code(125).stderr;
    assert!(stderr.contains("the guest has no agent"), "{stderr}");

    // A start that fails leaves the running VM its log.
    let mut second = user.turnstile(user.scratch.vm(&[]).get_args());
    assert_refused(second.args(["-d", "--id", "one"]), &["--id one: a running VM has this ID"]);
    let mut follower = Process::spawn(&mut user.turnstile(["logs", "--follow", "one"]));
    follower.wait_for("waiting\n");

    let stopped = user.run(&["stop", "-t", "0.2", "none", "one"]).assert_code(1);
    assert_eq!(stopped.stdout, "one\n");
    assert!(stopped.stderr.contains("no running VM has the ID none"), "{stopped:?}");
    assert_eq!(user.scratch.stats()["end"]["reason"], "signal");
    let stderr = follower.finish().assert_code(0).stderr;
    assert!(stderr.contains("the VM was stopped before the guest had shut down"), "{stderr}");
    assert_eq!(user.run(&["ps", "--quiet"]).stdout, "");
    assert!(user.run(&["ps", "--all"]).stdout.contains("one   Exited (143)"));
    assert_eq!(user.run(&["stop", "one"]).assert_code(0).stdout, "one\n");
}

#[test]
fn a_failed_start_has_the_usual_message_and_status_and_leaves_nothing() {
    let user = User::new();
    let vm = user.scratch.vm_with("gone", &[]);
    let attached = assert_refused(&mut user.turnstile(vm.get_args()), &["--disk gone"]);
    assert_eq!(assert_refused(user.turnstile(vm.get_args()).arg("--detach"), &[]), attached);
    Process::run(user.turnstile(vm.get_args()).args(["--detach", "--", "true"])).assert_code(125);
    assert_eq!(user.control_dir().read_dir().unwrap().count(), 0);
    for (args, status) in
        [(&["logs", "x"][..], 1), (&["snapshot", "x", "dir"], 1), (&["exec", "x", "true"], 125)]
    {
        assert!(user.run(args).assert_code(status).stderr.contains("VM has the ID x"));
    }
}

#[test]
fn a_detached_vm_holds_no_pipe_and_outlives_its_terminal() {
    let user = User::new();
    let mut vm = user.scratch.vm(&[Step::Wait]);
    vm.args(["--detach", "--vsock", "vsock"]);
    // The substitution ends only once every copy of its pipe is closed.
    let line = r#"echo "id=$("$@" 2>&1 7>&1)."; exec sleep 1000"#;
    let terminal = Terminal::open();
    let before = terminal.settings();
    let mut shell = Process::spawn_on(&terminal, &mut user.shell(line, vm.get_args()));
    shell.wait_for("id=");
    let id = shell.wait_for(".");
    assert_eq!(terminal.settings(), before);
    // The end of a session's leader hangs up the terminal's processes.
    shell.signal(Signal::HUP);
    shell.finish();
    drop(terminal);

    let vm = &user.vms()[0];
    assert_eq!((vm["pid"].to_string(), &vm["state"]), (id.clone(), &"running".into()));
    let session = |pid: &str| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.rsplit(") ").next().unwrap().split(' ').nth(4).unwrap().to_owned()
    };
    assert_eq!(session(&id), "0", "the VM has a controlling terminal");

    kill_process(Pid::from_raw(id.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    eventually("the status", || (user.vms()[0]["exit_status"] == 137).then_some(()));
}

#[test]
fn the_log_outlives_its_vm_and_is_bounded() {
    let user = User::new();
    user.detach(&user.scratch.vm(&[Step::Hello, end(Ending::TripleFault)]), "crashed", "cmdline");
    let log = user.run(&["logs", "-f", "crashed"]).assert_code(0);
    assert_eq!(log.stderr, "turnstile: the guest had a triple fault\n");
    assert_eq!(user.vms()[0]["exit_status"], 1);

    // Turnstile's own lines fill the log sooner than a serial port does.
    let mut vm = user.scratch.vm(&[Step::Wait]);
    user.detach(vm.args(["--log-level", "debug"]), "full", "waiting\n");
    let socket = Socket(user.control_dir().join("full.sock"));
    for _ in 0..200 {
        socket.get(&format!("/{}", "x".repeat(15_000)));
    }
    socket.get("/last");
    user.run(&["stop", "-t", "0", "full"]).assert_code(0);
    let log = user.run(&["logs", "full"]).assert_code(0);
    assert!(log.stdout.is_empty() && log.stderr.len() == 1 << 20 && log.stderr.contains("/last"));
    assert!(user.control_dir().join("full.log").metadata().unwrap().len() < 2100 << 10);
}

#[test]
fn an_attached_vm_has_no_log_and_can_be_stopped() {
    let user = User::new();
    let mut command = user.turnstile(user.scratch.vm(&[Step::Wait]).get_args());
    let vm = start_until_waiting(command.args(["--id", "here", "--stop-timeout", "0.1"]));
    assert!(user.run(&["logs", "here"]).assert_code(1).stderr.contains("without --detach"));
    user.run(&["stop", "here"]).assert_code(0);
    assert!(user.vms().is_empty());
    vm.finish().assert_code(143);
}
