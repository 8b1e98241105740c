//! The steps on the Job, and on the pod whose containers all have limits.

use std::fs;

use serde_json::json;

use crate::cluster::{self, Pod, STATE, kubectl, wait_for};

pub fn a_job_completes() {
    cluster::apply("job");
    let job = wait_for("/apis/batch/v1/namespaces/default/jobs/job", |job| {
        job["status"]["succeeded"] == 1 || job["status"]["failed"] == 1
    });
    assert_eq!(job["status"]["succeeded"], 1, "{}", job["status"]);
    assert_eq!(Pod::of("job").output_of("first"), "done\n");
}

pub fn a_pod_with_requests_only_can_use_them() {
    let log = Pod::of("job").output_of("fill");
    assert!(log.contains("1+0 records out"), "{log}");
}

pub fn exceeding_a_limit_is_an_oom_kill() {
    cluster::apply("limited");
    let pod = Pod::of("limited");
    let status = pod.wait_for_container("greedy", &["terminated"]);
    let end = &status["state"]["terminated"];
    assert!(end["reason"] == "OOMKilled" && end["exitCode"] == 137, "{end}\n{}", pod.log("greedy"));
}

pub fn a_raw_block_volume_reaches_its_device() {
    assert_eq!(Pod::of("limited").output_of("block"), format!("{}\n", 16 << 20));
    assert!(fs::read(format!("{STATE}/volume")).unwrap().starts_with(b"from-pod\n"));
}

pub fn a_privileged_container_has_tun_nftables_and_overlayfs() {
    let pod = Pod::of("limited");
    pod.wait_for_container("privileged", &["running"]);
    let script = "
        tunctl -t mesh0 > /dev/null; ls -d /sys/class/net/mesh0
        nft 'add table ip mesh; add chain ip mesh out { type nat hook output priority 0; }
            add rule ip mesh out tcp dport 80 redirect to :15001'
        nft list ruleset | grep -o 'redirect to :15001'
        mount -t tmpfs tmpfs /tmp; cd /tmp; mkdir lower upper work merged; echo below > lower/file
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged
        echo above >> merged/file; cat upper/file";
    let expected = "/sys/class/net/mesh0\nredirect to :15001\nbelow\nabove\n";
    assert_eq!(pod.exec("privileged", script), expected);
}

pub fn a_resize_adds_memory_and_processors() {
    let pod = Pod::of("limited");
    let limits = json!({ "cpu": "2", "memory": "512Mi" });
    let container = json!({ "name": "privileged", "resources": { "limits": limits } });
    let patch = json!({ "spec": { "containers": [container] } }).to_string();
    kubectl(&["patch", "pod", &pod.name, "--subresource=resize", "-p", &patch]);
    wait_for(&pod.path(), |pod| {
        let containers = cluster::items(&pod["status"]["containerStatuses"]);
        containers.iter().any(|container| container["resources"]["limits"] == limits)
    });
    // The VM started with the three containers' 160 MiB, and as much overhead.
    pod.fill_memory("privileged", 450);
    // The emulated host has only one processor to give to runc.
    let expected = if cluster::pods_are_vms() { 2 } else { 1 };
    let processors: u32 = pod.exec("privileged", "nproc").trim().parse().unwrap();
    assert!(processors >= expected, "{processors}");
}
