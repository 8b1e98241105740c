//! Kubernetes' own tests of a container runtime, on Turnstile and on runc.
//!
//! `TURNSTILE_TEST_FOCUS` is a regular expression for the tests to run.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use serde_json::{Value, json};
use turnstile_lab::Process;

use crate::critest_images::{self, REGISTRY};
use crate::daemon::{IMAGE, RUNC, wait_for_shim_processes};
use crate::network::{self, PLUGINS};
use crate::node::{Node, client_dir};

const TIMEOUT: Duration = Duration::from_hours(2);

/// The ends of the names of the tests that runc passes and a VM cannot.
const NEED_THE_HOST: [&str; 8] = [
    "HostIpc is true",
    "HostNetwork is true",
    "portforward in host network",
    "propagation from host to container",
    "propagation from host to container and vice versa",
    // These have AppArmor profiles of their own, which only the host's kernel knows.
    "apparmor_profile blocking writes",
    "permissive deprecated profile",
    "work with apparmor profile",
];

/// The outcome of each test that has run, by its name: the failure's message, or none.
type Outcomes = BTreeMap<String, Option<String>>;

#[test]
#[ignore = "long: it starts some hundred pods on each runtime"]
fn critest_passes_what_it_passes_on_runc_unless_that_needs_the_host() {
    let _apparmor = crate::apparmor::enable();
    let node = start_node();
    let _registry = critest_images::serve(&node.containerd.path(""));
    let [turnstile, runc] = ["turnstile", "runc"].map(|handler| run(&node, handler));
    wait_for_shim_processes(0);

    let mut wrong = Vec::new();
    for (name, _) in runc.iter().filter(|(_, failure)| failure.is_none()) {
        let should_fail = NEED_THE_HOST.iter().any(|end| name.ends_with(end));
        match turnstile.get(name) {
            Some(failure) if failure.is_some() == should_fail => {}
            outcome => wrong.push(format!("{name}: {outcome:?}")),
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    let failed_on_runc = runc.values().flatten().count();
    assert!(10 * failed_on_runc < runc.len(), "the node is no good for these tests: {runc:#?}");
}

fn start_node() -> Node {
    Node::start_with("k8s.io", |dir| {
        let networks = dir.join("cni");
        fs::create_dir(&networks).unwrap();
        let mut bridge = network::bridge(dir);
        bridge["isDefaultGateway"] = true.into();
        let ports = json!({ "type": "portmap", "capabilities": { "portMappings": true } });
        let list = json!({ "cniVersion": "1.0.0", "name": "pods", "plugins": [bridge, ports] });
        fs::write(networks.join("pods.conflist"), list.to_string()).unwrap();
        format!(
            "[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = {IMAGE:?}\n\
             cni = {{ bin_dir = {PLUGINS:?}, conf_dir = {networks:?} }}\n\
             registry.mirrors.'*'.endpoint = ['http://{REGISTRY}']\n\
             containerd.runtimes.runc.runtime_type = {RUNC:?}\n{}",
            include_str!("../../deploy/containerd.toml")
        )
    })
}

fn run(node: &Node, handler: &str) -> Outcomes {
    let path = |name: &str| node.containerd.path(name);
    // critest loads its AppArmor profiles through sudo, which root need not have.
    fs::write(path("sudo"), "#!/bin/sh\nexec \"$@\"\n").unwrap();
    fs::set_permissions(path("sudo"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut critest = Command::new(client_dir("critest").join("critest"));
    critest.env_clear().env("TMPDIR", path("")).current_dir(path(""));
    critest.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", path("").display()));
    critest.arg(format!("--runtime-endpoint=unix://{}", path("socket").display()));
    critest.args(["--runtime-handler", handler, "--ginkgo.json-report=report.json"]);
    // The tests of images reach no runtime.
    critest.args(["--ginkgo.seed=1", "--ginkgo.timeout=2h", "--ginkgo.skip=Image Manager"]);
    if let Ok(focus) = env::var("TURNSTILE_TEST_FOCUS") {
        critest.args(["--ginkgo.focus", &focus]);
    }
    let output = Process::spawn(&mut critest).timeout(TIMEOUT).finish();
    let report = fs::read(path("report.json")).unwrap_or_else(|_| panic!("{output:?}"));
    fs::remove_file(path("report.json")).unwrap();

    let outcomes = outcomes_in(&serde_json::from_slice(&report).unwrap());
    let passed = outcomes.len() - outcomes.values().flatten().count();
    let mut summary = format!("{handler} passes {passed} of {} tests\n", outcomes.len());
    for (name, failure) in &outcomes {
        if let Some(message) = failure {
            summary += &format!("  {name}: {:.300}\n", message.replace('\n', " "));
        }
    }
    // The harness would hold back what `eprintln!` prints.
    io::stderr().write_all(summary.as_bytes()).unwrap();
    outcomes
}

fn outcomes_in(report: &Value) -> Outcomes {
    let mut outcomes = Outcomes::new();
    for test in report[0]["SpecReports"].as_array().unwrap() {
        if test["LeafNodeType"] != "It" || test["State"] == "skipped" {
            continue;
        }
        let groups = test["ContainerHierarchyTexts"].as_array().unwrap().iter();
        let words: Vec<_> =
            groups.chain([&test["LeafNodeText"]]).filter_map(Value::as_str).collect();
        let mut failure = None;
        if test["State"] != "passed" {
            failure = Some(test["Failure"]["Message"].as_str().unwrap_or_default().into());
        }
        outcomes.insert(words.join(" "), failure);
    }
    outcomes
}
