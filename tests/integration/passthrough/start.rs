//! The ways to start, and the wait for a usable device.

use serde_json::Value;

use crate::support::{NO_NVME_DRIVER, Turn, Vm};

/// When a stage was done.
#[track_caller]
fn done(stats: &Value, stage: &str) -> u64 {
    let timeline = &stats["timeline"];
    let entry = timeline.as_array().unwrap().iter().find(|entry| entry["stage"] == stage);
    entry
        .and_then(|it| it["done_ns"].as_u64())
        .unwrap_or_else(|| panic!("no {stage} in {timeline}"))
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn with_each_setting_of_fast_start_the_command_finds_its_disk() {
    let turn = Turn::take();
    for setting in ["none", "open", "memory", "probe", "open,memory", "all"] {
        let mut guest = Vm::new().device(turn.vf(0)).flag("--fast-start", setting).start();
        guest.assert_disk_works("nvme0n1");
        let stats = guest.stats();
        for stage in ["device_open", "dma_mapped"] {
            let in_order = done(&stats, stage) < done(&stats, "device_usable")
                && (setting != "none" || done(&stats, stage) < done(&stats, "vcpus"));
            assert!(in_order, "{setting}: {}", stats["timeline"]);
        }
        assert_eq!(guest.finish().stderr, "", "{setting}");
    }
}

#[test]
fn a_driver_that_is_a_module_is_loaded() {
    let turn = Turn::take();
    let mut guest = Vm::new().generic_kernel().device(turn.vf(0)).start();
    guest.assert_disk_works("nvme0n1");
    guest.run("grep '^nvme ' /proc/modules");
    guest.finish();
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_driver_that_never_comes_fails_the_run_before_the_command() {
    let turn = Turn::take();
    let vm = Vm::new().device(format!("{},timeout=1s", turn.vf(0)));
    vm.flag("--cmdline", NO_NVME_DRIVER).assert_fails_with(&[turn.vf(0), "driver"]);
}
