//! The clients of containerd that call CNI plug-ins themselves.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use turnstile_lab::Process;

use crate::apparmor;
use crate::daemon::IMAGE;
use crate::network::{PLUGINS, bridge, fetch_page};
use crate::node::{Mount, Node, SERVER, assert_published, client_dir, mounts, runtime};

#[test]
#[ignore = "long: nerdctl takes minutes to build"]
fn nerdctl_runs_a_server_with_a_published_port() {
    let program = client_dir("nerdctl").join("nerdctl");
    let _apparmor = apparmor::enable();
    let node = Node::start("default");
    let idle_mounts = mounts();
    let dir = tempfile::tempdir().unwrap();
    let nerdctl = |words: &[&str]| {
        let mut command = Command::new(&program);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", dir.path());
        command.env("NERDCTL_TOML", dir.path().join("nerdctl.toml"));
        command.arg("--address").arg(node.containerd.path("socket"));
        command.arg("--data-root").arg(dir.path().join("data"));
        command.arg("--cni-netconfpath").arg(dir.path().join("networks"));
        Process::run(command.args(["--cni-path", PLUGINS]).args(words))
    };

    let runtime = format!("--runtime={}", runtime());
    let run = ["run", "-d", "--pull=never", &runtime, "--name=web", "--hostname=web", "-p=8080:80"];
    nerdctl(&[&run[..], &[IMAGE, "sh", "-c", SERVER]].concat()).assert_code(0);
    assert_published(8080, "web");
    // nerdctl has one status for every failure, and prints that of the process.
    let exec = nerdctl(&["exec", "web", "sh", "-c", "hostname; exit 7"]).assert_code(1);
    assert_eq!(exec.stdout, "web\n");
    assert!(exec.stderr.contains("exit code 7"), "{exec:?}");
    let processes = nerdctl(&["top", "web"]).assert_code(0).stdout;
    assert!(processes.contains("httpd -h /tmp"), "{processes}");
    let logs = nerdctl(&["logs", "web"]).assert_code(0);
    assert_eq!([logs.stdout, logs.stderr], ["to stdout\n", "to stderr\n"]);
    nerdctl(&["rm", "-f", "web"]).assert_code(0);
    node.assert_nothing_is_left(&idle_mounts);
}

#[test]
#[ignore = "long: starts a containerd and a VM for one flag"]
fn ctr_gives_a_container_the_default_cni_network() {
    let node = Node::start("default");
    // `ctr` has no flag for either directory.
    let _networks = Mount::new("tmpfs", "/etc/cni/net.d");
    let _plugins = Mount::new("tmpfs", "/opt/cni");
    symlink(PLUGINS, "/opt/cni/bin").unwrap();
    let network = bridge(&node.containerd.path("cni"));
    fs::write("/etc/cni/net.d/pods.conf", network.to_string()).unwrap();
    let idle_mounts = mounts();

    // The interface comes between Create and Start, and must be there for the first command.
    let script = "ip address >/tmp/index.html; httpd -h /tmp; echo serving; read line";
    let mut command = node.containerd.run_under(&runtime(), "web", &["--rm", "--cni"], script);
    let mut client = Process::spawn(&mut command);
    client.wait_for("serving");
    let interfaces = fetch_page();
    assert!(interfaces.contains("inet 10.9.0.2/24"), "{interfaces}");
    client.send("\n");
    client.finish().assert_code(0);
    node.assert_nothing_is_left(&idle_mounts);
}
