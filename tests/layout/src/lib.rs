//! Dependencies point one way, between crates and between the modules of a crate.

#![cfg(test)]

mod graph;
mod modules;

use std::fs;
use std::path::Path;
use std::process::Command;

use graph::Graph;
use serde_json::Value;

const TEST_KIT: [&str; 2] = ["turnstile-lab", "turnstile-bare"];
/// The packages whose programs `scripts/package` installs.
const SHIPPED: [&str; 5] =
    ["turnstile", "turnstile-fsd", "turnstile-shim", "turnstile-pod-network", "turnstile-node"];

fn packages() -> Vec<Value> {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(["metadata", "--no-deps", "--format-version=1"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    list(&metadata["packages"]).to_vec()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn crate_graph(with_dev_dependencies: bool) -> Graph {
    let mut graph = Graph::default();
    for package in packages() {
        for dependency in list(&package["dependencies"]) {
            // A package names itself to turn on a feature for its tests.
            let is_itself = dependency["name"] == package["name"];
            if !is_itself && (with_dev_dependencies || dependency["kind"] != "dev") {
                let manifest = text(&package["manifest_path"]);
                graph.add_edge(text(&package["name"]), text(&dependency["name"]), manifest);
            }
        }
    }
    graph
}

#[test]
fn no_crate_is_in_a_cycle_even_through_its_tests() {
    let edges = crate_graph(true).edges_in_cycles();
    assert!(edges.is_empty(), "\n{}", edges.join("\n"));
}

#[test]
fn no_module_is_in_a_cycle() {
    let mut edges = Vec::new();
    for package in packages() {
        for target in list(&package["targets"]) {
            let root = text(&target["src_path"]);
            for edge in modules::graph(Path::new(root)).edges_in_cycles() {
                edges.push(format!("{root}: {edge}"));
            }
        }
    }
    assert!(edges.is_empty(), "\n{}", edges.join("\n"));
}

#[test]
fn a_cycle_is_found_through_re_exports_globs_and_macros() {
    let source = "
        pub use outer::first::First;
        mod outer {
            pub use second::*;
            pub mod first { pub struct First(super::Second); }
            mod second { pub struct Second; fn show() { println!(\"{}\", crate::First::NAME); } }
            mod third { use super::Second; }
        }";
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().join("lib.rs");
    fs::write(&root, source).unwrap();
    assert_eq!(
        modules::graph(&root).edges_in_cycles(),
        [
            "outer::first -> outer::second (outer::first uses super::Second)",
            "outer::second -> outer::first (outer::second uses crate::First::NAME)",
        ]
    );
}

#[test]
fn an_embedder_builds_no_study_emulator_or_test_kit() {
    let graph = crate_graph(false);
    let built = graph.reachable_from("turnstile-vmm");
    assert!(built.contains("turnstile-devices"), "{built:?}");
    for unwanted in ["turnstile-study", "turnstile-emulator"].iter().chain(&TEST_KIT) {
        assert!(!built.contains(unwanted), "turnstile-vmm depends on {unwanted}");
    }
}

#[test]
fn no_shipped_program_links_the_test_kit() {
    let graph = crate_graph(false);
    for package in SHIPPED {
        let linked = graph.reachable_from(package);
        assert!(!linked.is_empty(), "there is no package {package}");
        for unwanted in TEST_KIT {
            assert!(!linked.contains(unwanted), "{package} depends on {unwanted}");
        }
    }
}
