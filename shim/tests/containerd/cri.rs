//! A pod as the kubelet makes one, with the configuration that is shipped.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use turnstile_lab::{Process, eventually};

use crate::daemon::{Daemon, IMAGE};
use crate::network::{self, PLUGINS, host};

fn start() -> Daemon {
    Daemon::start_with("k8s.io", |dir| {
        let networks = dir.join("cni");
        fs::create_dir(&networks).unwrap();
        fs::write(networks.join("pods.conf"), network::bridge(dir).to_string()).unwrap();
        format!(
            "[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = {IMAGE:?}\n\
             cni = {{ bin_dir = {PLUGINS:?}, conf_dir = {networks:?} }}\n\
             containerd.default_runtime_name = 'turnstile'\n{}",
            include_str!("../../deploy/containerd.toml")
        )
    })
}

#[test]
#[ignore = "it takes Go to build crictl; `scripts/test --long` runs it"]
fn crictl_runs_a_pod_of_two_containers() {
    network::enter();
    let daemon = start();
    let crictl = |words: &[&str]| {
        let mut command = Command::new("crictl");
        command.arg(format!("--runtime-endpoint=unix://{}", daemon.path("socket").display()));
        Process::run(command.arg("--timeout=170s").args(words))
            .assert_code(0)
            .stdout
            .trim()
            .to_owned()
    };
    let file = |name: &str, config: Value| {
        fs::write(daemon.path(name), config.to_string()).unwrap();
        daemon.path(name).to_str().unwrap().to_owned()
    };
    let config = file(
        "pod.json",
        json!({
            "metadata": { "name": "web", "namespace": "test", "uid": "1" },
            "hostname": "web-0",
            "log_directory": daemon.path("logs"),
            "dns_config": { "servers": ["10.9.0.1"] },
            "annotations": { "io.turnstile.cpus": "2" },
            "linux": { "cgroup_parent": "/k8s.io" },
        }),
    );
    for dir in ["logs", "volume"] {
        fs::create_dir(daemon.path(dir)).unwrap();
    }
    let pod = crictl(&["runp", "--runtime", "turnstile", &config]);
    assert!(fs::exists("/run/turnstile/web.sock").unwrap());
    let launch = |name: &str, script: &str| {
        let container = file(
            name,
            json!({
                "metadata": { "name": name },
                "image": { "image": IMAGE },
                "command": ["sh", "-c", script],
                "log_path": format!("{name}.log"),
                "mounts": [{ "container_path": "/volume", "host_path": daemon.path("volume") }],
                "linux": { "security_context": { "seccomp": { "profile_type": 0 } } },
            }),
        );
        let id = crictl(&["create", "--no-pull", &pod, &container, &config]);
        crictl(&["start", &id]);
        id
    };
    let server = launch("server", "exec httpd -f -h /volume");
    let client = launch(
        "client",
        "nproc; hostname; cat /etc/resolv.conf; echo page > /volume/index.html
         until wget -qO- 127.0.0.1 2> /dev/null; do sleep 0.1; done; exit 7",
    );
    let status =
        || crictl(&["inspect", "-o", "go-template", "--template", "{{.status.exitCode}}", &client]);
    eventually("the client ends", || (status() == "7").then_some(()));
    assert_eq!(crictl(&["logs", &client]), "2\nweb-0\nnameserver 10.9.0.1\npage");
    assert_eq!(network::fetch_page(), "page\n");

    crictl(&["update", "--memory", "67108864", &server]);
    assert_eq!(
        crictl(&["exec", "--sync", &server, "cat", "/sys/fs/cgroup/memory.max"]),
        "67108864"
    );
    assert!(crictl(&["stats", "-o", "json", &server]).contains("workingSetBytes"));

    crictl(&["rmp", "--force", &pod]);
    daemon.assert_nothing_is_left();
    assert_eq!(host("ip netns list; ip link show type veth"), "");
}
