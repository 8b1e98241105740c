//! The steps on the Deployment's pod.

use std::fs;
use std::time::Duration;

use crate::cluster::{
    self, Pod, STATE, fetch, items, kubectl, spawn_kubectl, wait_for, wait_until,
};

const SERVICE: &str = "http://10.79.0.80/";

/// How long a command may take on a pod that runs.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

pub fn a_deployment_serves_behind_a_service() {
    cluster::apply("web");
    let deployment = "/apis/apps/v1/namespaces/default/deployments/web";
    wait_for(deployment, |it| it["status"]["readyReplicas"] == 1);
    assert_eq!(wait_until("the Service answers", || fetch(SERVICE)), "from-init\n");
}

pub fn init_and_sidecar_containers_run() {
    let pod = Pod::of("web");
    pod.output_of("init");
    assert_eq!(pod.exec("server", "wget -qO- 127.0.0.1:8081"), "from-sidecar\n");
}

pub fn an_empty_dir_on_disk_has_sub_paths_and_the_fs_group() {
    let pod = Pod::of("web");
    let script = "touch /disk/new; stat -c %u:%g /disk/new /settings/..data/colour";
    assert_eq!(pod.exec("sidecar", script), "1000:2000\n0:2000\n");
    assert_eq!(pod.exec("server", "ls /site; cat /etc/greeting"), "index.html\nhello");
}

pub fn an_empty_dir_in_memory_is_a_shared_tmpfs() {
    let script = "cat /memory/index.html; stat -fc %T /memory; echo $(($(stat -fc '%b * %S' /memory) >> 20))";
    assert_eq!(Pod::of("web").exec("server", script), "from-sidecar\ntmpfs\n16\n");
}

pub fn a_container_without_a_limit_can_use_its_request() {
    Pod::of("web").fill_memory("server", 350);
}

pub fn a_config_map_change_raises_an_inotify_event() {
    let pod = Pod::of("web");
    assert!(pod.log("sidecar").contains("Watches established"), "{}", pod.log("sidecar"));
    kubectl(&["patch", "configmap", "settings", "-p", r#"{"data": {"colour": "blue"}}"#]);
    // A change to the pod makes the kubelet look at its volumes before the minute is up.
    kubectl(&["annotate", "--overwrite", "pod", &pod.name, "colour=blue"]);
    pod.exec(
        "sidecar",
        "timeout 180 sh -c 'until grep -q blue /settings/colour; do sleep 2; done'; sleep 10",
    );
    // Programs that watch a ConfigMap wait for this link to be replaced.
    let events = pod.log("sidecar");
    let is_swap = |line: &str| line.ends_with("MOVED_TO ..data") || line.ends_with("CREATE ..data");
    assert!(events.lines().any(is_swap), "{events}");
}

pub fn port_forward_reaches_loopback() {
    let mut forward = spawn_kubectl(&["port-forward", &Pod::of("web").name, "18081:8081"]);
    forward.wait_for("Forwarding from 127.0.0.1");
    assert_eq!(fetch("http://127.0.0.1:18081/").unwrap(), "from-sidecar\n");
}

pub fn cp_copies_both_ways() {
    let remote = format!("{}:/tmp/copy", Pod::of("web").name);
    let [sent, received] = ["sent", "received"].map(|name| format!("{STATE}/{name}"));
    let bytes: Vec<u8> = (0..=250).cycle().take(300_000).collect();
    fs::write(&sent, &bytes).unwrap();
    kubectl(&["cp", "-c", "server", &sent, &remote]);
    kubectl(&["cp", "-c", "server", &remote, &received]);
    assert!(fs::read(received).unwrap() == bytes);
}

pub fn attach_carries_input_and_output() {
    let pod = Pod::of("web");
    let mut attach =
        spawn_kubectl(&["attach", "-i", &pod.name, "-c", "server"]).timeout(COMMAND_TIMEOUT);
    attach.send("this\n");
    attach.wait_for("heard this\n");
}

pub fn debug_sees_its_target() {
    let pod = Pod::of("web");
    let flags =
        ["--image=localhost/tools:1", "--target=server", "--profile=general", "-c=debugger"];
    kubectl(&[&["debug", &pod.name], &flags[..], &["--", "ps"]].concat());
    let processes = pod.output_of("debugger");
    assert!(
        processes.contains("httpd -p 8080") && !processes.contains("inotifywait"),
        "{processes}"
    );
}

/// `kubectl top` shows what the metrics server has read here.
pub fn the_kubelet_reports_usage() {
    let labels =
        format!(r#"{{container="server",namespace="default",pod="{}"}} "#, Pod::of("web").name);
    let page = cluster::get_text("/api/v1/nodes/node/proxy/metrics/resource").unwrap();
    for metric in ["container_memory_working_set_bytes", "container_cpu_usage_seconds_total"] {
        let (_, rest) = page.split_once(&format!("{metric}{labels}")).expect(&page);
        let value: f64 = rest.split_whitespace().next().unwrap().parse().unwrap();
        assert!(value > 0.0, "{page}");
    }
}

pub fn pods_outlive_containerd() {
    outlive("containerd");
}

pub fn pods_outlive_the_kubelet() {
    outlive("kubelet");
}

fn outlive(daemon: &str) {
    let pod = Pod::of("web");
    let before = pod.wait_for_container("server", &["running"]);
    cluster::restart(daemon);
    let log = format!("{}/log?container=server", pod.path());
    wait_until("the kubelet serves the pod again", || cluster::get_text(&log));
    pod.exec("server", &format!("echo after-{daemon} > /proc/1/fd/1"));
    wait_until("the container's output is logged", || {
        let log = pod.log("server");
        if log.contains(&format!("after-{daemon}")) { Ok(()) } else { Err(log) }
    });
    assert_eq!(wait_until("the Service answers", || fetch(SERVICE)), "from-init\n");
    let status = &cluster::get(&pod.path())["status"];
    assert_eq!(status["containerStatuses"][0]["containerID"], before["containerID"]);
    assert!(
        items(&status["initContainerStatuses"]).iter().all(|it| it["restartCount"] == 0),
        "{status}"
    );
}
