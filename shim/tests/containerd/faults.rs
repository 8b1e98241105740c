//! Whatever fails, containerd is told, and nothing is left.

use std::fs;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use turnstile_lab::{Process, eventually};

use crate::daemon::Daemon;

fn kill(pid: i32) {
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

fn parent(pid: i32) -> i32 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:\t")?.parse().ok()).unwrap()
}

#[test]
fn a_create_that_fails_says_why_and_leaves_nothing() {
    let daemon = Daemon::start();
    let mistakes: [(&[&str], &str); 5] = [
        (&["--annotation", "io.turnstile.kernel=/etc/shadow"], "io.turnstile.kernel"),
        (&["--annotation", "io.turnstile.cpus=3"], "max-cpus"),
        (&["--net-host"], "host's network"),
        (&["--mount", "type=bind,src=/absent,dst=/a,options=rbind"], "cannot mount /absent"),
        (&["--env", "PATH=/nowhere"], "`sh` not found"),
    ];
    for (flags, reason) in mistakes {
        let output =
            Process::run(&mut daemon.run("bad", &[&["--rm"], flags].concat(), "")).assert_code(1);
        assert!(output.stderr.contains(reason), "{}", output.stderr);
        daemon.assert_nothing_is_left();
    }
}

#[test]
fn a_limit_on_file_sizes_fails_the_create_and_kills_no_process() {
    let daemon = Daemon::start();
    // The memory of a guest that boots is a file, and is larger than this.
    let limit = Rlimit { current: Some(64 << 20), maximum: None };
    prlimit(Some(daemon.pid()), Resource::Fsize, limit).unwrap();
    // No other test has left a template of this size.
    let flags = ["--rm", "--annotation", "io.turnstile.memory-mib=250"];
    let output = Process::run(&mut daemon.run("limited", &flags, "")).assert_code(1);
    assert!(output.stderr.contains("File too large"), "{}", output.stderr);
    daemon.assert_nothing_is_left();
}

#[test]
fn a_create_whose_client_leaves_is_undone() {
    let daemon = Daemon::start();
    let run = Process::spawn(&mut daemon.run("left", &[], "sleep 1000"));
    eventually("its VM boots", || fs::exists("/run/turnstile/left.sock").unwrap().then_some(()));
    drop(run);
    daemon.assert_nothing_is_left();
}

#[test]
fn a_task_ends_with_its_vm_or_its_shim_and_its_volume_is_untouched() {
    let daemon = Daemon::start();
    fs::create_dir(daemon.path("volume")).unwrap();
    let mount = format!("type=bind,src={},dst=/v,options=rbind", daemon.path("volume").display());
    for victim in ["vm", "shim"] {
        let script = format!("echo kept > /v/{victim}; echo ready; sleep 1000");
        let mut run = Process::spawn(&mut daemon.run(victim, &["--mount", &mount], &script));
        run.wait_for("ready");
        let (vm, _) = daemon.task(victim);
        kill(if victim == "vm" { vm } else { parent(vm) });
        let status = run.finish().status;
        assert!(if victim == "vm" { status.code() == Some(137) } else { !status.success() });
        daemon.assert_nothing_is_left();
        assert_eq!(fs::read_to_string(daemon.path("volume").join(victim)).unwrap(), "kept\n");
    }
}

#[test]
fn a_pod_has_the_hard_limits_and_finishes_its_work_when_every_process_gets_sigterm() {
    let daemon = Daemon::start();
    let files = getrlimit(Resource::Nofile);
    prlimit(Some(daemon.pid()), Resource::Nofile, Rlimit { current: Some(256), ..files }).unwrap();
    let script = "trap 'sleep 3; echo saved > /v/state; echo bye; exit 3' TERM
                  echo ready; while :; do sleep 1; done";
    let flags = ["--rm", "--mount", &daemon.volume("volume", "/v")];
    let mut run = Process::spawn(&mut daemon.run("service", &flags, script));
    run.wait_for("ready");

    let members = fs::read_to_string("/sys/fs/cgroup/default/service/cgroup.procs").unwrap();
    let mut processes: Vec<i32> = members.lines().map(|pid| pid.parse().unwrap()).collect();
    processes.push(parent(daemon.task("service").0));
    assert_eq!(processes.len(), 3, "the VM, its file server and the shim");
    for pid in processes {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
        let numbers: Vec<_> = line.split_whitespace().collect();
        assert_eq!(numbers[0], numbers[1], "the soft limit of {pid}");
        kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM).unwrap();
    }
    assert_eq!(run.finish().assert_code(3).stdout, "ready\nbye\n");
    assert_eq!(fs::read_to_string(daemon.path("volume/state")).unwrap(), "saved\n");
    daemon.assert_nothing_is_left();
}

#[test]
fn a_container_writes_on_through_a_restart_of_containerd() {
    let mut daemon = Daemon::start();
    let mut run =
        Process::spawn(&mut daemon.run("writer", &[], "while :; do echo line; sleep 0.2; done"));
    run.wait_for("line");
    drop(run);
    daemon.restart();
    let mut attached = Process::spawn(&mut daemon.command(&["task", "attach", "writer"]));
    attached.wait_for("line");
    assert_eq!(daemon.task("writer").1, "RUNNING");
    daemon.ctr(&["task", "kill", "--signal", "KILL", "writer"]);
    attached.finish().assert_code(137);
    eventually("it is deleted", || (daemon.ctr(&["task", "list", "-q"]).is_empty()).then_some(()));
    daemon.assert_nothing_is_left();
}
