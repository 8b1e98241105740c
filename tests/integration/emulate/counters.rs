//! The statistics come out of the emulated host while its VM runs.

use std::fs;

use serde_json::Value;
use turnstile_bare::Step;
use turnstile_bare::step::{Provocation, Provoke};
use turnstile_lab::Process;

use crate::support::{Dir, TURNSTILE};

#[test]
fn top_and_json_lines_see_the_exits_inside() {
    let dir = Dir::new();
    let id = format!("emulated-{}", std::process::id());
    let cpuid = Step::Provoke(Provoke { by: Provocation::Cpuid, count: 77, ..Provoke::default() });
    let mut vm = Process::spawn(dir.emulated(&[cpuid, Step::Wait]).args([
        "--id",
        &id,
        "--stats-lines",
        "lines",
    ]));
    vm.wait_for("waiting");
    let top = Process::run(std::process::Command::new(TURNSTILE).arg("top")).assert_code(0).stdout;
    let heading = top.lines().find(|line| line.starts_with(&format!("{id}: ")));
    assert!(heading.is_some_and(|line| line.ends_with("on an emulated host")), "{top}");
    vm.send("\n");
    vm.finish().assert_code(0);

    let lines = fs::read_to_string(dir.path("lines")).unwrap();
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.len() > 1 && lines.last() == Some(&dir.stats()));
    assert_eq!(dir.stats()["phases"][0]["exits"]["by_reason"]["cpuid"], 77);
}
