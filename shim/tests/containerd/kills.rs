//! Containers that are killed or deleted at awkward moments.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};
use turnstile_harness::host::available_mib;
use turnstile_lab::{Process, eventually};

use crate::daemon::{Daemon, shim_processes};
use crate::network::{self, host};
use crate::pods::{NAMESPACE, add_pod_network, delete_pod_network};

const SEED: u64 = 1;
const CONTAINERS: u32 = 200;

/// A seeded number below `limit`.
fn choose(round: u32, what: &str, limit: u32) -> u32 {
    let mut hasher = DefaultHasher::new();
    (SEED, round, what).hash(&mut hasher);
    u32::try_from(hasher.finish() % u64::from(limit)).unwrap()
}

#[test]
#[ignore = "it takes many minutes on the emulated host; `scripts/test --long` runs it"]
fn two_hundred_containers_that_are_killed_at_random_moments_leave_nothing() {
    network::enter();
    let daemon = Daemon::start();
    add_pod_network(&daemon);
    let network = format!("network:{NAMESPACE}");
    let flags = ["--null-io", "--with-ns", &network, "--mount", &daemon.volume("volume", "/v")];
    let time_a_start = || {
        let start = Instant::now();
        daemon.detach("timed", &flags[1..], "sleep 1000");
        let time = start.elapsed();
        daemon.remove("timed");
        time
    };
    // The first start makes the template.
    time_a_start();
    let start_time = time_a_start();
    let available_before = available_mib().unwrap();

    for round in 0..CONTAINERS {
        let id = format!("doomed-{round}");
        let mut client = Process::spawn(&mut daemon.run(&id, &flags, "sleep 1000"));
        thread::sleep(start_time * choose(round, "moment", 130) / 100);
        // The victim is the client, the shim, the VM's process or the file server.
        let victim = shim_processes().get(choose(round, "victim", 4) as usize).copied();
        eprintln!("round {round} kills {victim:?}");
        if victim.is_none_or(|pid| kill_process(pid, Signal::KILL).is_err()) {
            client.signal(Signal::KILL);
        }
        eventually("the container is deleted", || {
            // Each of these fails while containerd is still at work, or finds nothing.
            Process::run(&mut daemon.command(&["task", "delete", "--force", &id]));
            Process::run(&mut daemon.command(&["container", "delete", &id]));
            let is_gone = !client.is_running() && daemon.ctr(&["container", "ls", "-q"]).is_empty();
            is_gone.then_some(())
        });
        daemon.assert_nothing_is_left();
        let links = host("ip -n pod link");
        assert!(!links.contains("tstap"), "{links}");
    }
    time_a_start();
    daemon.assert_nothing_is_left();
    assert!(available_before - available_mib().unwrap() < 64.0);
    delete_pod_network(&daemon);
}

#[test]
#[ignore = "its guest loads a module; `scripts/test --long` runs it"]
fn a_privileged_container_has_tun_and_no_device_of_the_hosts_and_all_its_cgroups_are_signalled() {
    let daemon = Daemon::start();
    let script = r#"set -e
        tunctl -t tap0 > /dev/null; test ! -e /dev/vfio -a ! -e /dev/kvm
        mount -t cgroup2 none /tmp; cd /tmp$(cut -d: -f3 /proc/self/cgroup); mkdir below
        sh -c 'echo $$ > below/cgroup.procs; trap "exit 5" TERM; echo ready; while :; do sleep 1 || :; done'
        exit 1"#;
    let mut run = Process::spawn(&mut daemon.run("init", &["--rm", "--privileged"], script));
    run.wait_for("ready");
    // The first process ignores the signal, and ends with the status of the one below.
    daemon.ctr(&["task", "kill", "--all", "init"]);
    run.finish().assert_code(5);
    daemon.assert_nothing_is_left();
}

#[test]
#[ignore = "it waits for timeouts; `scripts/test --long` runs it"]
fn a_delete_that_outlasts_its_client_leaves_nothing() {
    let daemon = Daemon::start();
    daemon.detach("slow", &[], "true");
    eventually("it has stopped", || (daemon.task("slow").1 == "STOPPED").then_some(()));
    let vm = Pid::from_raw(daemon.task("slow").0).unwrap();
    kill_process(vm, Signal::STOP).unwrap();
    let mut delete = daemon.command(&["--timeout", "10s", "task", "delete", "slow"]);
    Process::run(&mut delete).assert_code(1);
    kill_process(vm, Signal::CONT).unwrap();
    daemon.assert_nothing_is_left();
}
