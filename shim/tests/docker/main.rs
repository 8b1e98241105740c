//! The shim under Docker, Compose, nerdctl, `ctr run --cni` and critest, with their defaults.
//!
//! `TURNSTILE_TEST_RUNTIME=io.containerd.runc.v2` runs the same tests on runc, which shows whether
//! a failure is the shim's.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod apparmor;
mod cni;
mod critest;
mod critest_images;
#[path = "../containerd/daemon.rs"]
#[allow(dead_code, reason = "the tests of containerd use the rest")]
mod daemon;
mod dns;
mod engine;
mod kills;
mod limits;
#[path = "../containerd/network.rs"]
mod network;
mod networks;
mod node;

use std::env;
use std::time::Instant;

use turnstile_lab::Process;

use crate::engine::Docker;
use crate::node::{SERVER, assert_published, is_turnstile, vcpu_threads};

turnstile_lab::needs!(EmulatedHost);

type Check = fn(&Docker);

/// What the long tests check, one after another on one daemon, since a daemon is slow to start.
const CHECKS: [(&str, Check); 6] = [
    ("networks", networks::containers_reach_each_other_as_networks_come_and_go),
    ("compose", networks::the_services_of_a_project_reach_each_other),
    ("apparmor", apparmor::the_default_profile_confines_and_a_custom_one_is_not_ignored),
    ("update", limits::limits_hold_for_exec_and_follow_updates),
    ("oom", limits::a_program_over_its_memory_limit_is_killed),
    ("kills", kills::a_run_that_is_ended_at_any_moment_leaves_nothing),
];

/// Runs every check, or those that `$TURNSTILE_TEST_CHECKS` names with commas between them.
fn check_docker(client: &str) {
    let checks = match env::var("TURNSTILE_TEST_CHECKS") {
        Ok(names) => names.split(',').map(check_named).collect(),
        Err(_) => CHECKS.to_vec(),
    };
    let _apparmor = apparmor::enable();
    let docker = Docker::start(client);
    for (name, check) in checks {
        eprintln!("checking {name}");
        let start = Instant::now();
        check(&docker);
        docker.assert_nothing_is_left();
        eprintln!("{name} passed in {:.0?}", start.elapsed());
    }
}

fn check_named(name: &str) -> (&'static str, Check) {
    let found = CHECKS.into_iter().find(|check| check.0 == name);
    found.unwrap_or_else(|| panic!("{name:?} is not among {:?}", CHECKS.map(|check| check.0)))
}

#[test]
fn docker_runs_a_server_on_a_user_network() {
    let docker = Docker::start("docker-26");
    docker.ok("network create back");
    docker.detach("web", "--network back -p 8080:80", SERVER);
    assert_published(8080, "web");
    assert_eq!(vcpu_threads(&docker.inspect("web", ".State.Pid")).is_empty(), !is_turnstile());

    // `/etc/hosts` has the name too, but `nslookup` asks only the server.
    let answer = docker.exec("web", "nslookup -type=a web").assert_code(0).stdout;
    assert!(answer.contains("127.0.0.11"), "{answer}");
    assert!(answer.contains(&docker.address("web", "back")), "{answer}");
    let processes = docker.ok("top web");
    assert!(processes.contains("httpd -h /tmp"), "{processes}");

    // The end of the container may cut this process short, so its own status says nothing.
    docker.exec("web", "echo 7 >/tmp/status");
    assert_eq!(docker.ok("wait web"), "7\n");
    let logs = Process::run(&mut docker.command("logs web")).assert_code(0);
    assert_eq!([logs.stdout, logs.stderr], ["to stdout\n", "to stderr\n"]);
    docker.ok("rm web");
    docker.assert_nothing_is_left();
}

#[test]
#[ignore = "long: boots some twenty VMs"]
fn docker_26_works_with_its_defaults() {
    check_docker("docker-26");
}

#[test]
#[ignore = "long: boots some twenty VMs"]
fn docker_28_works_with_its_defaults() {
    check_docker("docker-28");
}
