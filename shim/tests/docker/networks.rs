//! Docker's bridges, its name server, and Compose.

use std::fs;

use serde_json::json;
use turnstile_lab::Process;

use crate::daemon::IMAGE;
use crate::dns::{OUTSIDE_ADDRESS, OUTSIDE_NAME, Upstream};
use crate::engine::Docker;
use crate::node::{SERVER, assert_published, client_dir, runtime};

pub fn containers_reach_each_other_as_networks_come_and_go(docker: &Docker) {
    let _upstream = Upstream::start();
    docker.ok("network create back");
    docker.detach("web", "-p 8080:80", SERVER);
    assert_published(8080, "web");
    docker.detach("store", "--network back -p 8081:80", SERVER);
    assert_published(8081, "store");
    // The first asks the upstream server itself, and the second asks through Docker's own.
    assert_resolves_outside_name(docker, "web");
    assert_resolves_outside_name(docker, "store");

    docker.ok("network connect back web");
    let address = format!("inet {}/", docker.address("web", "back"));
    let interfaces = || docker.exec("web", "ip address").assert_code(0).stdout;
    assert_eq!(docker.exec("web", &fetch("store")).assert_code(0).stdout, "store\n");
    assert_eq!(docker.exec("store", &fetch("web")).assert_code(0).stdout, "web\n");
    assert!(interfaces().contains(&address), "{}", interfaces());
    assert_resolves_outside_name(docker, "web");

    docker.ok("network disconnect back web");
    let wait = retry(&format!("! ip address | grep -F '{address}'"));
    docker.exec("web", &wait).assert_code(0);
    assert_published(8080, "web");

    docker.ok("rm --force web store");
    docker.ok("network rm back");
}

pub fn the_services_of_a_project_reach_each_other(docker: &Docker) {
    let service = |name: &str, script: &str| {
        // Compose would put its own variables in.
        let command = ["sh", "-c", &script.replace('$', "$$")];
        json!({
            "image": IMAGE,
            "pull_policy": "never",
            "runtime": runtime(),
            "hostname": name,
            "command": command,
        })
    };
    let mut store = service("store", SERVER);
    store["ports"] = json!(["8082:80"]);
    // This one starts to serve only once it has reached the other.
    let mut web = service("web", &format!("{} && {{ {SERVER}; }}", fetch("store")));
    web["ports"] = json!(["8083:80"]);
    web["depends_on"] = json!(["store"]);
    let file = docker.path("compose.json");
    let project = json!({ "name": "shop", "services": { "store": store, "web": web } });
    fs::write(&file, project.to_string()).unwrap();
    let compose = |words: &str| {
        let mut command = docker.client(client_dir("compose").join("docker-compose"));
        command.arg("--file").arg(&file).args(words.split(' '));
        Process::run(&mut command).assert_code(0).stdout
    };

    compose("up --detach");
    assert_published(8082, "store");
    assert_published(8083, "web");
    let logs = compose("logs --no-log-prefix web");
    assert!(logs.contains("store\n"), "{logs}");
    compose("down --timeout 0");
}

#[track_caller]
fn assert_resolves_outside_name(docker: &Docker, container: &str) {
    let script = format!("nslookup -type=a {OUTSIDE_NAME}");
    let answer = docker.exec(container, &script).assert_code(0).stdout;
    assert!(answer.contains(&OUTSIDE_ADDRESS.to_string()), "{answer}");
}

/// A script that prints the page of the container `name`.
fn fetch(name: &str) -> String {
    retry(&format!("wget -q -O - http://{name}/"))
}

/// A script that repeats `command` until it succeeds, or exits after sixty failures.
fn retry(command: &str) -> String {
    format!("n=0; until {command}; do [ $((n += 1)) -lt 60 ] || exit 1; sleep 1; done")
}
