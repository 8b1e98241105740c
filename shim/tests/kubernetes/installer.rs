//! The steps on the manifest, its exporter, and what stays on the node.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::cluster::{self, PODS, Pod, STATE, get, items, kubectl, succeed, wait_for, wait_until};

const MANIFEST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/turnstile.yaml");
const NODE_IMAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/node-image");
const BUILT_SHIM: &str = env!("CARGO_BIN_EXE_containerd-shim-turnstile-v2");
const SHIM: &str = "/opt/turnstile/bin/containerd-shim-turnstile-v2";
const CONFIG: &str = "/etc/containerd/config.toml";
const NODE: &str = "/api/v1/nodes/node";
const INSTALLER_PODS: &str = "/api/v1/namespaces/turnstile/pods";
const LATER_EDIT: &str = "\n[debug]\nlevel = 'info'\n";

pub fn the_image_builds() {
    succeed(
        Command::new(NODE_IMAGE)
            .arg(Path::new(BUILT_SHIM).parent().unwrap())
            .arg(cluster::IMAGE_ARCHIVE),
    );
}

pub fn the_manifest_installs() {
    fs::write(format!("{STATE}/files-before"), node_files()).unwrap();
    fs::copy(CONFIG, format!("{STATE}/config-before")).unwrap();
    // Validating would have the API server build its whole schema, which outlasts kubectl's patience.
    kubectl(&["apply", "--validate=false", "-f", MANIFEST]);

    // The emulated host has no systemd, so the test is the operator.
    wait_for_warning("restart containerd by hand");
    assert_eq!(label(), Value::Null);
    cluster::restart("containerd");
    wait_for_installer(&Value::Null);
    assert_eq!(label(), "true");
}

pub fn the_exporter_has_the_pods_counters() {
    let address = &get(INSTALLER_PODS)["items"][0]["status"]["podIP"];
    let page =
        cluster::fetch(&format!("http://{}:9464/metrics", address.as_str().unwrap())).unwrap();
    if !cluster::pods_are_vms() {
        return assert_eq!(page, "");
    }
    let labels = format!(r#"namespace="default",pod="{}""#, Pod::of("web").name);
    for family in ["exits_total", "exits_by_reason_total", "ept_violations_total"] {
        let start = format!("turnstile_{family}{{");
        let mut samples = page.lines().filter(|line| line.starts_with(&start));
        let is_counted = |line: &str| line.contains(&labels) && !line.ends_with(" 0");
        let of_family: Vec<_> = samples.clone().collect();
        assert!(samples.any(is_counted), "{family} has no count for {labels}: {of_family:#?}");
    }
    let types: Vec<_> = page.lines().filter(|line| line.starts_with("# TYPE")).collect();
    assert_eq!(types.len(), BTreeSet::from_iter(&types).len(), "{types:#?}");
}

pub fn a_new_installer_pod_changes_nothing() {
    let identities =
        || [SHIM, CONFIG].map(|path| fs::metadata(path).map(|it| (it.ino(), it.mtime())).unwrap());
    let before = identities();
    let old_pod = get(INSTALLER_PODS)["items"][0]["metadata"]["uid"].clone();
    kubectl(&["rollout", "restart", "--namespace=turnstile", "daemonset/turnstile-node"]);
    wait_for_installer(&old_pod);
    assert_eq!(identities(), before);
    assert_eq!(label(), "true");
}

pub fn a_removal_waits_for_running_pods() {
    fs::write(CONFIG, fs::read_to_string(CONFIG).unwrap() + LATER_EDIT).unwrap();
    mock_systemd();
    kubectl(&["delete", "--wait=false", "-f", MANIFEST]);
    wait_for(NODE, |node| node.is_object() && node["metadata"]["labels"]["turnstile"].is_null());
    if cluster::pods_are_vms() {
        wait_for_warning("Turnstile pods still run");
        assert!(fs::read_to_string(CONFIG).unwrap().contains(SHIM));
    }
    assert_eq!(Pod::of("web").exec("server", "echo alive"), "alive\n");
}

pub fn deleted_pods_leave_nothing() {
    kubectl(&["delete", "deployments,jobs,pods", "--all", "--wait=false"]);
    wait_for(PODS, |list| list["items"].as_array().is_some_and(Vec::is_empty));
    // The installer's pod has a shim of runc's until its removal has ended.
    wait_for(INSTALLER_PODS, |list| list["items"].as_array().is_some_and(Vec::is_empty));
    wait_until("no shim, socket or bundle is left", || {
        let bundles = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
        let directories = ["/run/turnstile", "/run/containerd/s", bundles];
        let mut left: Vec<_> = directories.into_iter().flat_map(entries).collect();
        let programs = entries("/proc").filter_map(|process| process.join("exe").read_link().ok());
        left.extend(
            programs.filter(|program| program.to_string_lossy().contains("containerd-shim")),
        );
        if left.is_empty() { Ok(()) } else { Err(format!("{left:?}")) }
    });
}

pub fn the_removal_leaves_the_node_as_it_was() {
    let saved = |name: &str| fs::read_to_string(format!("{STATE}/{name}")).unwrap();
    assert_eq!(fs::read_to_string(CONFIG).unwrap(), saved("config-before") + LATER_EDIT);
    assert_eq!(node_files(), saved("files-before"));
    assert!(!Path::new("/run/turnstile-pod").exists());
    assert_eq!(saved("systemctl-calls"), "restart containerd\n");
    assert_eq!(label(), Value::Null);
    for kind in ["clusterroles", "clusterrolebindings"] {
        let path = format!("/apis/rbac.authorization.k8s.io/v1/{kind}/turnstile-node-removal");
        wait_for(&path, Value::is_null);
    }
}

fn label() -> Value {
    get(NODE)["metadata"]["labels"]["turnstile"].clone()
}

#[track_caller]
fn wait_for_warning(text: &str) {
    wait_until(&format!("an event says `{text}`"), || {
        let warnings = cluster::warnings();
        if warnings.contains(text) { Ok(()) } else { Err(warnings) }
    });
}

/// Waits until the DaemonSet's only pod is ready, and is not the one with the UID `old_pod`.
#[track_caller]
fn wait_for_installer(old_pod: &Value) {
    wait_for(INSTALLER_PODS, |list| match items(&list["items"]) {
        [pod] => {
            pod["metadata"]["uid"] != *old_pod
                && pod["status"]["containerStatuses"][0]["ready"] == true
        }
        _ => false,
    });
}

/// Makes the node look as if it ran systemd, with a `systemctl` that only notes its arguments.
fn mock_systemd() {
    let systemctl = "/usr/local/sbin/systemctl";
    fs::create_dir_all("/run/systemd/system").unwrap();
    fs::write(systemctl, format!("#!/bin/sh\necho \"$*\" >> {STATE}/systemctl-calls\n")).unwrap();
    fs::set_permissions(systemctl, fs::Permissions::from_mode(0o755)).unwrap();
}

/// The names, modes and owners in the places that the installer writes to.
fn node_files() -> String {
    let list = "find /etc/containerd /etc/turnstile /opt/turnstile /var/cache/turnstile* /run/turnstile-node* -printf '%p %m %u\\n' | sort";
    succeed(Command::new("sh").args(["-c", list]))
}

fn entries(directory: &str) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}
