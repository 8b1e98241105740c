//! The shim on a host that enforces SELinux, with a small policy of the test's own.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

#[path = "../containerd/daemon.rs"]
#[allow(dead_code, reason = "the tests of containerd use the rest")]
mod daemon;

use std::fs;
use std::process::Command;

use daemon::{Daemon, TURNSTILE};
use rustix::fs::{XattrFlags, setxattr};
use serde_json::json;
use turnstile_lab::Process;

turnstile_lab::needs!(Selinux);

const POLICY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/selinux/policy.cil");

const ENFORCE: &str = "mount -t selinuxfs none /sys/fs/selinux; cd $(mktemp -d)
    secilc -o policy $0; dd if=policy of=/sys/fs/selinux/load bs=1M; echo 1 > /sys/fs/selinux/enforce";

/// `ctr run` of a script in a container of this type. `ctr` has no flag for that.
fn run(daemon: &Daemon, kind: &str, script: &str) -> Command {
    let namespaces = ["pid", "mount", "network"].map(|kind| json!({ "type": kind }));
    let spec = json!({
        "ociVersion": "1.0.2",
        "root": { "path": daemon.path("tree") },
        "mounts": [
            { "destination": "/proc", "type": "proc", "source": "proc" },
            { "destination": "/dev", "type": "tmpfs", "source": "tmpfs" },
        ],
        "process": {
            "args": ["/bin/sh", "-c", script],
            "cwd": "/",
            "selinuxLabel": format!("system_u:system_r:{kind}:s0:c1,c2"),
        },
        "linux": {
            "namespaces": namespaces,
            "cgroupsPath": "/default/labelled",
            "mountLabel": "system_u:object_r:container_file_t:s0:c1,c2",
        },
    });
    fs::write(daemon.path("spec.json"), spec.to_string()).unwrap();
    let mut command = daemon.command(&["run", "--rm", "--runtime", TURNSTILE, "--config"]);
    command.arg(daemon.path("spec.json")).arg("labelled");
    command
}

#[test]
#[ignore = "it takes an emulated host of its own; `scripts/test --long` runs it"]
fn the_default_label_confines_the_vm_and_its_file_server_and_a_custom_one_is_refused() {
    Process::run(Command::new("sh").args(["-ec", ENFORCE, POLICY])).assert_code(0);
    let daemon = Daemon::start();
    let tree = daemon.path("tree");
    fs::create_dir(&tree).unwrap();
    let mut unpack = Command::new("tar");
    Process::run(unpack.arg("-xf").arg(daemon.path("layer.tar")).current_dir(&tree)).assert_code(0);
    for name in ["public", "host-only"] {
        fs::write(tree.join(name), format!("{name}\n")).unwrap();
    }
    let host_only = b"system_u:object_r:host_only_t:s0";
    setxattr(tree.join("host-only"), "security.selinux", host_only, XattrFlags::empty()).unwrap();

    let script = "/bin/cat /public /host-only; echo ready; read line";
    let mut container = Process::spawn(&mut run(&daemon, "container_t", script));
    assert_eq!(container.wait_for("ready"), "public\n");
    let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.task("labelled").0)).unwrap();
    assert!(maps.contains("/snapshot/memory"), "the VM has no template");
    let members = fs::read_to_string("/sys/fs/cgroup/default/labelled/cgroup.procs").unwrap();
    let label = |pid| fs::read_to_string(format!("/proc/{pid}/attr/current")).unwrap();
    let labels: Vec<_> = members.lines().map(label).collect();
    assert_eq!(labels, ["system_u:system_r:container_kvm_t:s0:c1,c2\0"; 2]);
    container.send("\n");
    let output = container.finish().assert_code(0);
    assert!(output.stderr.contains("Permission denied"), "{output:?}");

    let refused = Process::run(&mut run(&daemon, "custom_t", "true")).assert_code(1);
    assert!(refused.stderr.contains("custom_t"), "{refused:?}");
    daemon.assert_nothing_is_left();
}
