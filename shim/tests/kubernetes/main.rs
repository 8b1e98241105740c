//! Turnstile under a real kubelet, from its installation by the manifest to its removal.
//!
//! A cluster takes minutes to come up, so one test has all the steps, and goes on after one fails.
//! With `TURNSTILE_TEST_RUNTIME_CLASS` empty the pods run on runc, which checks the steps themselves.
//! `TURNSTILE_TEST_STEPS` names the steps to run, with commas between them.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod cluster;
mod installer;
mod limits;
mod web;

use std::io::{self, Write};
use std::time::Instant;
use std::{env, panic};

turnstile_lab::needs!(EmulatedHost);

macro_rules! steps {
    ($($step:path),* $(,)?) => { [$((stringify!($step), $step as fn())),*] };
}

#[test]
#[ignore = "long: it runs a Kubernetes cluster on the emulated host"]
fn kubernetes_installs_turnstile_runs_pods_on_it_and_removes_it() {
    let steps = steps![
        installer::the_image_builds,
        cluster::start,
        installer::the_manifest_installs,
        limits::a_job_completes,
        limits::a_pod_with_requests_only_can_use_them,
        web::a_deployment_serves_behind_a_service,
        web::init_and_sidecar_containers_run,
        web::an_empty_dir_on_disk_has_sub_paths_and_the_fs_group,
        web::an_empty_dir_in_memory_is_a_shared_tmpfs,
        web::a_container_without_a_limit_can_use_its_request,
        web::a_config_map_change_raises_an_inotify_event,
        web::port_forward_reaches_loopback,
        web::cp_copies_both_ways,
        web::attach_carries_input_and_output,
        web::debug_sees_its_target,
        web::the_kubelet_reports_usage,
        installer::the_exporter_has_the_pods_counters,
        limits::exceeding_a_limit_is_an_oom_kill,
        limits::a_raw_block_volume_reaches_its_device,
        limits::a_privileged_container_has_tun_nftables_and_overlayfs,
        limits::a_resize_adds_memory_and_processors,
        web::pods_outlive_containerd,
        web::pods_outlive_the_kubelet,
        installer::a_new_installer_pod_changes_nothing,
        installer::a_removal_waits_for_running_pods,
        installer::deleted_pods_leave_nothing,
        installer::the_removal_leaves_the_node_as_it_was,
    ];
    let chosen = env::var("TURNSTILE_TEST_STEPS").unwrap_or_default();
    let mut failed = Vec::new();
    for (name, step) in steps {
        if chosen.split(',').any(|part| name.contains(part)) && !run_step(name, step) {
            assert_ne!(name, "cluster::start", "the other steps need the cluster");
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "these steps failed: {failed:#?}\n{}", cluster::warnings());
}

fn run_step(name: &str, step: fn()) -> bool {
    let start = Instant::now();
    let has_passed = panic::catch_unwind(step).is_ok();
    let outcome = if has_passed { "ok" } else { "FAILED" };
    let line = format!("step {name} ... {outcome}, {} s\n", start.elapsed().as_secs());
    // The harness would hold back what `eprintln!` prints until the test has ended.
    io::stderr().write_all(line.as_bytes()).unwrap();
    has_passed
}
