//! `turnstile study`, from its flags to its report in a browser. It finds its own host.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod browser;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use turnstile_lab::{Process, Signal};

/// A runtime that no containerd has, with a name that is markup.
const HOSTILE: &str = "containerd:<img src=x onerror=document.title=1>";

fn turnstile() -> Command {
    Command::new(env!("CARGO_BIN_EXE_turnstile"))
}

fn study(out: &Path, words: &str) -> Command {
    let mut command = turnstile();
    command.args(["study", "--allow-debug-build", "--size", "tiny", "--out"]).arg(out);
    command.args(words.split_whitespace());
    // Nothing listens there, whatever this machine runs.
    command.env("CONTAINERD_ADDRESS", out.join("no-containerd"));
    command
}

/// Root is needed for containers and counts, and the emulated host always has it.
fn as_root(command: &Command, out: &Path) -> Command {
    let lab = Path::new(env!("CARGO_BIN_EXE_turnstile")).with_file_name("turnstile-lab");
    assert!(lab.exists(), "`cargo test --workspace` makes {}", lab.display());
    let mut wrapper = Command::new(lab);
    wrapper
        .args(["host", "--vfs", "1", "--writable"])
        .arg(out)
        .arg("--")
        .arg(command.get_program());
    wrapper.args(command.get_args()).envs(command.get_envs().map(|(key, it)| (key, it.unwrap())));
    wrapper
}

fn results(out: &Path) -> Value {
    serde_json::from_slice(&fs::read(out.join("results.json")).unwrap()).unwrap()
}

/// Returns the study's stderr.
fn run_as_root(command: &Command, out: &Path) -> String {
    let run = Process::spawn(&mut as_root(command, out));
    run.timeout(Duration::from_mins(30)).finish().assert_code(0).stderr
}

/// What the first trial of a case has measured.
fn measured<'a>(results: &'a Value, stack: &str, case: &str) -> &'a Value {
    let mut trials = results["trials"].as_array().unwrap().iter();
    &trials.find(|it| it["stack"] == stack && it["case"] == case).expect(case)["measured"]
}

fn figure(results: &Value, stack: &str, case: &str, name: &str) -> f64 {
    let trial = measured(results, stack, case);
    trial["figures"][name].as_f64().or(trial["counts"][name].as_f64()).expect(name)
}

/// Checks the report at a phone's width in the dark, and at a laptop's in the light.
fn check_report(out: &Path, least_charts: usize, texts: &[&str]) {
    for (width, is_dark) in [(360, true), (1280, false)] {
        let page = browser::load(&out.join("report.html"), width, is_dark);
        assert_eq!([page.has_light_text, page.has_light_labels], [is_dark; 2]);
        assert!(page.width <= width && page.charts >= least_charts && page.images == 0, "{page:?}");
        assert!(texts.iter().all(|text| page.text.contains(text)), "{}", page.text);
        let second_line = page.text.lines().filter(|it| !it.is_empty()).nth(1).unwrap();
        assert!(second_line.contains("emulated host"));
    }
}

#[test]
fn a_tiny_study_counts_what_tuning_removes_and_its_report_fits_a_phone() {
    let out = tempfile::tempdir().unwrap();
    let mut command =
        study(out.path(), "file-io --operations write --file-mib 16 --profile host --stacks");
    command.arg(format!("runc,firecracker-like,blk,{HOSTILE}"));
    let said = run_as_root(&command, out.path());
    assert!(
        said.contains("page cache") && said.contains(" left: file-io: blk, write 64 KiB"),
        "{said}"
    );

    let results = results(out.path());
    assert!(results["unavailable"][HOSTILE].is_string(), "{results}");
    let count = |stack, name| figure(&results, stack, "write 64 KiB", name);
    assert!(count("runc", "system calls") >= count("runc", "requests"), "{results}");
    let [none, many, few] =
        ["runc", "firecracker-like", "blk"].map(|it| count(it, "exits: ept_violation"));
    assert!(none == 0.0 && many > 10.0 * few, "{results}");
    let profile = "write 64 KiB, host-profile";
    assert!(figure(&results, "firecracker-like", profile, "handling EPT, %") > 0.0, "{results}");
    let table = fs::read_to_string(out.path().join("results.csv")).unwrap();
    assert!(
        table.contains(",write 64 KiB,1,count,exits: ept_violation,0,emulated time,debug build\n"),
        "{table}"
    );

    assert!(results["started"].as_str().unwrap().starts_with("20"), "{results}");
    assert!(results["build"]["debug"] == true && results["host"]["huge_pages"].is_string());
    let script = measured(&results, "blk", "write 64 KiB")["commands"][0].as_str().unwrap();
    assert!(script.contains("--rw=write --bs=64k"), "{script}");
    let texts = [HOSTILE, "passes over a file of 16 MiB", "Do not cite these figures: debug build"];
    check_report(out.path(), 7, &texts);
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn every_other_study_runs_into_one_report() {
    let out = tempfile::tempdir().unwrap();
    let scores = out.path().join("scores.csv");
    fs::write(&scores, "function,score\nkvm_vcpu_ioctl,0.5\nvfs_read,0.25\nno_such_function,9\n")
        .unwrap();
    let names = "mmap,startup,cpu,memory,disk,network,apps,attack-surface";
    let mut command = study(out.path(), &format!("{names} --stacks host,turnstile --scores"));
    run_as_root(command.arg(scores), out.path());

    let results = results(out.path());
    for trial in results["trials"].as_array().unwrap() {
        let figures = trial["measured"]["figures"].as_object();
        assert!(figures.is_some_and(|it| !it.is_empty()), "{trial}");
    }
    let ours = |case, name| figure(&results, "turnstile", case, name);
    assert!(ours("growth", "mappings after the private ones") >= 1000.0);
    let [huge, small, prefaulted] =
        ["first touch", "first touch, small pages", "first touch, small pages, prefaulted"]
            .map(|case| ours(case, "EPT violations a page"));
    assert!(small > 0.5 && huge < 0.1 && prefaulted < 0.1, "{huge} {small} {prefaulted}");
    let held = |stack| figure(&results, stack, "1 at once, 512 MiB", "memory a sandbox, MiB");
    let [shell, vm] = ["host", "turnstile"].map(held);
    assert!(shell.abs() < 8.0 && (32.0..256.0).contains(&vm), "{shell} {vm}");
    assert!(ours("read 128 KiB", "left in the host's cache, % of the I/O") < 10.0);
    let weighted = |stack| figure(&results, stack, "all workloads", "kernel functions, weighted");
    assert_eq!(["host", "turnstile"].map(weighted), [0.25, 0.75]);
    check_report(out.path(), 25, &["The growth is linear in", "memcached and MariaDB"]);
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn gvisor_a_peer_and_a_virtual_function_start() {
    let out = tempfile::tempdir().unwrap();
    let words = "startup --stacks gvisor,vfio,qemu --case alone --case ablation";
    run_as_root(&study(out.path(), words), out.path());
    let results = results(out.path());
    for stack in ["gvisor", "vfio", "qemu"] {
        assert!(figure(&results, stack, "alone", "start to exit, ms") > 0.0);
    }
    let stage = |name| figure(&results, "vfio", "ablation all", name);
    assert!(stage("dma_mapped mean, s") < stage("workload mean, s"), "{results}");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_study_moves_to_the_instruction_clock_where_a_nic_carries_requests() {
    let out = tempfile::tempdir().unwrap();
    let words =
        "network --instruction-clock --stacks host,vfio --case requests --rounds 2 --kernel";
    let generic = Process::run(turnstile().args(["kernel", "--generic"])).assert_code(0).stdout;
    let run = Process::spawn(study(out.path(), words).arg(generic.trim()));
    run.timeout(Duration::from_mins(30)).finish().assert_code(0);
    let results = results(out.path());
    assert_eq!(results["host"]["instruction_clock"], true);
    assert!(figure(&results, "vfio", "requests", "p50 round trip, µs") > 0.0);
    check_report(out.path(), 1, &["on the instruction clock", "4 of 4 trials"]);
}

#[test]
fn a_debug_build_is_refused_unless_it_is_asked_for() {
    let out = tempfile::tempdir().unwrap();
    let mut command = turnstile();
    // The device is refused next, so that a release build does not start a study either.
    command.args(["study", "cpu", "--instruction-clock", "--device", "ff:1f.7", "--out"]);
    let refusal = Process::run(command.arg(out.path())).assert_code(2).stderr;
    assert_eq!(refusal.contains("--allow-debug-build"), cfg!(debug_assertions), "{refusal}");
}

#[test]
fn results_of_the_first_release_give_a_report() {
    let out = tempfile::tempdir().unwrap();
    fs::copy("benches/study/tests/format-1.json", out.path().join("results.json")).unwrap();
    Process::run(turnstile().args(["study", "report"]).arg(out.path())).assert_code(0);
    check_report(out.path(), 3, &["Started: not recorded", "25.2"]);
}

#[test]
fn a_missing_program_is_named_with_its_package() {
    let mut list = turnstile();
    let text = Process::run(list.args(["study", "list"]).env("PATH", "")).assert_code(0).stdout;
    assert!(text.contains("needs sysbench, ffmpeg: missing: apt install"), "{text}");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn an_interrupted_study_resumes_and_can_be_compared() {
    let out = tempfile::tempdir().unwrap();
    let words = "file-io --stacks host --operations read --file-mib 4 --rounds 3 --seconds 2";
    let mut first = Process::spawn(&mut study(out.path(), words));
    first.wait_for_stderr("round 2");
    first.signal(Signal::INT);
    first.finish().assert_code(130);
    assert!(out.path().join("report.html").exists());
    let kept = results(out.path())["trials"][0].clone();

    let other = Process::run(&mut study(out.path(), &words.replace("host", "blk"))).assert_code(2);
    assert!(other.stderr.contains("with --stacks [\"host\"]"), "{}", other.stderr);
    let second = Process::run(&mut study(out.path(), words)).assert_code(0);
    assert!(
        second.stderr.contains("resuming") && !second.stderr.contains("round 1"),
        "{}",
        second.stderr
    );
    let trials = &results(out.path())["trials"];
    assert_eq!((&trials[0], trials.as_array().unwrap().len()), (&kept, 3));

    Process::run(&mut study(out.path(), &words.replace("rounds 3", "rounds 4"))).assert_code(0);
    let more = &results(out.path())["trials"];
    assert_eq!((&more[2], more.as_array().unwrap().len()), (&trials[2], 4));

    let mut compare = turnstile();
    compare.args(["study", "compare"]).arg(out.path()).arg(out.path().join("results.json"));
    assert!(Process::run(&mut compare).assert_code(0).stdout.contains("\n0 of "));
}

#[test]
#[ignore = "it takes minutes on the emulated host; `scripts/test --long` runs it"]
fn the_other_stacks_of_turnstiles_run_with_both_controls() {
    let out = tempfile::tempdir().unwrap();
    let words = "file-io --stacks kata-like,fs,fs-dax,pmem,vfio --operations randwrite --file-mib 196 \
                 --modes direct,small-guest --device 0000:01:00.1 --destroy-device-contents";
    run_as_root(&study(out.path(), words), out.path());
    assert_eq!(results(out.path())["trials"].as_array().unwrap().len(), 10);
}

#[test]
fn neither_a_device_nor_a_file_is_overwritten_unasked() {
    let out = tempfile::tempdir().unwrap();
    fs::write(out.path().join("report.html"), "mine").unwrap();
    let refusal = Process::run(&mut study(out.path(), "file-io --stacks host")).assert_code(2);
    assert!(refusal.stderr.contains("report.html is not a study's"), "{}", refusal.stderr);
    for studies in ["all", "attack-surface --stacks vfio"] {
        let words = format!("{studies} --device ff:1f.7");
        let refusal = Process::run(&mut study(out.path(), &words)).assert_code(2);
        assert!(refusal.stderr.contains("--destroy-device-contents"), "{}", refusal.stderr);
    }
}
