//! What a container costs to start and to keep, beside runc and gVisor: see `docs/benchmarks.md`.
//!
//! The container is a shell without a network that prints a line and waits. Memory is the
//! proportional set size of all processes, with shims and guests, over five containers after the
//! first.

#![allow(clippy::unwrap_used, reason = "a failure is the end of the run")]

#[path = "../tests/containerd/daemon.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod daemon;

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use daemon::{Daemon, RUNC, TURNSTILE};
use rustix::process::{getpid, set_child_subreaper};
use turnstile_harness::host::first_cpu_busy_time;
use turnstile_harness::markdown::{cell, table};
use turnstile_harness::rounds::{Series, in_turn};
use turnstile_harness::stats::figure;
use turnstile_harness::usage::proportional_mib_of_descendants;
use turnstile_lab::{Need, Process};

const ROUNDS: usize = 5;
const FURTHER_CONTAINERS: u32 = 5;

/// The time for what a start leaves running in the background.
const SETTLING: Duration = Duration::from_secs(1);

/// A wrapper that gives the container only a loopback interface, as the other runtimes do.
const RUNSC: &str = "#!/bin/sh\nexec runsc --network=none \"$@\"\n";

struct Contender<'a> {
    name: &'a str,
    runtime: &'a str,
    flags: &'a [&'a str],
    shim_config: &'a str,
}

fn main() {
    Need::InstructionClock.satisfy();
    // A shim leaves its parent.
    set_child_subreaper(Some(getpid())).unwrap();
    let daemon = Daemon::start();
    let runsc = daemon.path("runsc");
    fs::write(&runsc, RUNSC).unwrap();
    fs::set_permissions(&runsc, fs::Permissions::from_mode(0o755)).unwrap();
    let gvisor = ["--runc-binary", runsc.to_str().unwrap()];
    let turnstile =
        |name, shim_config| Contender { name, runtime: TURNSTILE, flags: &[], shim_config };
    let contenders = [
        Contender { name: "runc", runtime: RUNC, flags: &[], shim_config: "" },
        Contender { name: "gVisor", runtime: RUNC, flags: &gvisor, shim_config: "" },
        turnstile("Turnstile", ""),
        turnstile("Turnstile, `templates = 0`", "templates = 0"),
    ];
    let mut series = contenders.map(Series::new);
    for series in &series {
        // This fills the page cache, and makes the template.
        trial(&daemon, &series.contender);
    }
    for round in 0..ROUNDS {
        for series in in_turn(round, &mut series) {
            series.measure(|contender| Ok(trial(&daemon, contender)));
        }
    }
    let mut rows = Vec::new();
    for series in series {
        let row = rows.push_mut(vec![series.contender.name.to_owned()]);
        row.extend([0, 1, 2].map(|index| cell(series.spread(|it| Some(it[index])))));
        row.push(figure(weigh(&daemon, &series.contender)));
    }
    let headings = ["Runtime", "To the first output", "`exec`", "The end", "MiB for each further"];
    println!("{}", table(&headings, 1, rows));
}

impl Contender<'_> {
    fn run(&self, daemon: &Daemon, id: &str, flags: &[&str], script: &str) -> Command {
        fs::write(daemon.path("shim.toml"), self.shim_config).unwrap();
        daemon.run_under(self.runtime, id, &[flags, self.flags].concat(), script)
    }
}

/// The millions of instructions to start a container, to run `true` in it, and to end it.
fn trial(daemon: &Daemon, contender: &Contender<'_>) -> [f64; 3] {
    let mut command = contender.run(daemon, "bench", &["--rm"], "echo ready; read line");
    let (mut run, to_start) = count(|| {
        let mut run = Process::spawn(&mut command);
        run.wait_for("ready");
        run
    });
    let (_, to_exec) = count(|| daemon.exec("bench", "true").assert_code(0));
    let (_, to_end) = count(|| {
        run.send("\n");
        run.finish().assert_code(0)
    });
    [to_start, to_exec, to_end]
}

/// The clock also runs while the processor waits for this machine's files, so only busy time counts.
fn count<T>(work: impl FnOnce() -> T) -> (T, f64) {
    thread::sleep(SETTLING);
    let before = first_cpu_busy_time().unwrap();
    let result = work();
    (result, (first_cpu_busy_time().unwrap() - before).as_secs_f64() * 1e3)
}

/// The proportional set size that each idle container adds to that of the first.
fn weigh(daemon: &Daemon, contender: &Contender<'_>) -> f64 {
    let ids: Vec<_> = (0..=FURTHER_CONTAINERS).map(|index| format!("idle-{index}")).collect();
    let mut totals = Vec::new();
    for id in &ids {
        let mut command = contender.run(daemon, id, &["--detach", "--null-io"], "sleep 100000");
        Process::run(&mut command).assert_code(0);
        thread::sleep(SETTLING);
        totals.push(proportional_mib_of_descendants().unwrap());
    }
    for id in &ids {
        daemon.remove(id);
    }
    (totals[totals.len() - 1] - totals[0]) / f64::from(FURTHER_CONTAINERS)
}
