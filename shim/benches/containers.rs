//! What a container costs to start and to keep, beside runc and gVisor: see `docs/containers.md`.

#![allow(clippy::unwrap_used, reason = "a failure is the end of the run")]

#[path = "../tests/containerd/daemon.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod daemon;

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};
use std::{fs, thread};

use daemon::{Daemon, RUNC, TURNSTILE};
use turnstile_harness::markdown;
use turnstile_harness::stats::Spread;
use turnstile_lab::{Need, Process};

const ROUNDS: usize = 5;

/// The time for what a start leaves running in the background.
const SETTLING: Duration = Duration::from_secs(2);

/// A wrapper that gives the container only a loopback interface, as the other runtimes do.
const RUNSC: &str = "#!/bin/sh\nexec runsc --network=none \"$@\"\n";

fn main() {
    Need::LinuxKvm.satisfy();
    let daemon = Daemon::start();
    let runsc = daemon.path("runsc");
    fs::write(&runsc, RUNSC).unwrap();
    fs::set_permissions(&runsc, fs::Permissions::from_mode(0o755)).unwrap();
    let runtimes: [(&str, &str, &[&str]); 5] = [
        ("runc", RUNC, &[]),
        ("gVisor", RUNC, &["--runc-binary", runsc.to_str().unwrap()]),
        ("Turnstile, `fs`", TURNSTILE, &[]),
        ("Turnstile, `fs-dax`", TURNSTILE, &["--annotation", "io.turnstile.rootfs=fs-dax"]),
        ("Turnstile, `blk`", TURNSTILE, &["--annotation", "io.turnstile.rootfs=blk"]),
    ];
    let round = || runtimes.map(|(_, runtime, flags)| trial(&daemon, runtime, flags));
    // The first round fills the page cache.
    round();
    let rounds: Vec<_> = (0..ROUNDS).map(|_| round()).collect();
    let mut rows = Vec::new();
    for (index, (name, ..)) in runtimes.into_iter().enumerate() {
        let row = rows.push_mut(vec![name.to_owned()]);
        for column in 0..3 {
            let spread =
                Spread::of(rounds.iter().map(|round| round[index][column] as f64)).unwrap();
            row.push(format!("{} ({} to {})", spread.median, spread.low, spread.high));
        }
    }
    let headings = ["Runtime", "To its first output, ms", "To the end of `ctr`, ms", "Memory, MiB"];
    println!("{}", markdown::table(&headings, 1, rows));
}

/// The milliseconds to start and to end, and the mebibytes in between.
fn trial(daemon: &Daemon, runtime: &str, flags: &[&str]) -> [u128; 3] {
    let flags = [&["--rm"], flags].concat();
    let before = processes();
    let started = Instant::now();
    let mut run =
        Process::spawn(&mut daemon.run_under(runtime, "bench", &flags, "echo ready; read line"));
    run.wait_for("ready");
    let to_start = started.elapsed();
    thread::sleep(SETTLING);
    let new = &processes() - &before;
    let kib: u128 = new.iter().filter(|pid| **pid != run.id()).filter_map(proportional_kib).sum();
    let ending = Instant::now();
    run.send("\n");
    run.finish().assert_code(0);
    let to_end = ending.elapsed();
    thread::sleep(SETTLING);
    [to_start.as_millis(), to_end.as_millis(), kib >> 10]
}

fn processes() -> BTreeSet<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn proportional_kib(pid: &u32) -> Option<u128> {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    text.lines().find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"))?.trim().parse().ok()
}
