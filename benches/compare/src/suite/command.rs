//! The whole life of a sandbox that runs `true` in a directory: a VM, or a container.
//!
//! Turnstile has its default flags, and each runtime has the configuration that its `spec` writes,
//! without a terminal. gVisor runs with `--network=none`.

use std::fs;
use std::process::{self, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use turnstile_harness::oci;

use super::load::MILLISECONDS;
use crate::contender::{Group, Runtime};
use crate::experiment::{Experiment, Need, Trial};
use crate::metric::Readings;

pub fn suite() -> Vec<Experiment> {
    let label = ("command", "Running `true` in a directory, from `exec` to the exit");
    let experiment = Experiment::new(label, Group::Command, &[MILLISECONDS], measure);
    vec![Experiment { needs: vec![Need::Rootfs], ..experiment }]
}

fn measure(Trial { bench, contender, .. }: Trial<'_>) -> Result<Readings> {
    let linux = bench.linux()?;
    let tree = linux.tree.as_ref().context("the load needs a root directory")?;
    let bundle = tempfile::tempdir_in(bench.directory())?;
    let mut command = Command::new(&contender.program);
    if let Runtime::Vm(_) = contender.runtime {
        command.arg("--kernel").arg(&linux.kernel).arg("--rootfs").arg(tree).args(["--", "true"]);
    } else {
        let config = oci::config(&contender.program, bundle.path(), tree, &["true"])?;
        fs::write(bundle.path().join(oci::CONFIG_FILE), config.to_string())?;
        if contender.runtime == Runtime::Gvisor {
            // The command then has a loopback interface at most, as in the other sandboxes.
            command.arg("--network=none");
        }
        command.current_dir(&bundle).arg("run").arg(format!("compare-{}", process::id()));
    }
    // The output goes to a file, since a process that stays behind would hold a pipe open.
    let log = bundle.path().join("log");
    let output = fs::File::create(&log)?;
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    let started = Instant::now();
    let status = command.status().context("cannot start it")?;
    let time = started.elapsed();
    ensure!(status.success(), "{status}: {}", fs::read_to_string(log)?.trim());
    Ok(vec![(MILLISECONDS, time.as_secs_f64() * 1e3)])
}
