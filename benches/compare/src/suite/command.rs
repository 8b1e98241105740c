//! The whole life of a sandbox that runs `true` in a directory: a VM, or a container.

use std::fs;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Experiment;
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::options::Options;
use crate::roster::Field;
use crate::vmm::Vmm;

const TIME: Metric = Metric::cost("Milliseconds");

pub fn suite() -> Vec<Box<dyn Experiment>> {
    vec![Box::new(RunTrue)]
}

struct RunTrue;

impl Experiment for RunTrue {
    fn name(&self) -> &'static str {
        "command"
    }

    fn title(&self) -> &'static str {
        "Running `true` in a directory, from `exec` to the exit"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![TIME]
    }

    fn field(&self) -> Field {
        Field::Command
    }

    fn missing_flag(&self, options: &Options) -> Option<&'static str> {
        options.rootfs.is_none().then_some("--rootfs")
    }

    fn trial(&self, bench: &Bench, contender: &Contender, _: u64) -> Result<Readings> {
        let program = contender.program.as_ref().context("this needs a sandbox")?;
        let linux = bench.linux.as_ref().context("this needs a kernel")?;
        let tree = linux.tree.as_ref().context("this needs a root")?;
        let bundle = tempfile::tempdir_in(bench.directory())?;
        let mut command = Command::new(&program.binary.path);
        if let Vmm::Turnstile(flags) = program.vmm {
            command.args(flags).args(["--kernel", &linux.kernel, "--rootfs"]).arg(tree);
            command.args(["--", "true"]);
        } else {
            write_bundle(&program.binary.path, bundle.path(), tree)?;
            // As with the others, the command then has a loopback interface at most.
            command.args(matches!(program.vmm, Vmm::Gvisor).then_some("--network=none"));
            command.current_dir(&bundle).arg("run").arg(format!("compare-{}", process::id()));
        }
        Ok(vec![(TIME, run(&mut command)?.as_secs_f64() * 1e3)])
    }
}

/// The runtime's own default configuration, for `true` in `tree`.
fn write_bundle(runtime: &Path, bundle: &Path, tree: &Path) -> Result<()> {
    run(Command::new(runtime).arg("spec").current_dir(bundle))?;
    let path = bundle.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    config["root"]["path"] = json!(tree.to_string_lossy());
    config["process"]["args"] = json!(["true"]);
    config["process"]["terminal"] = json!(false);
    Ok(fs::write(path, config.to_string())?)
}

/// Returns how long it took to succeed.
fn run(command: &mut Command) -> Result<Duration> {
    // Not a pipe, which a process that stays behind would hold open.
    let mut log = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let started = Instant::now();
    let status = command.status().context("cannot start it")?;
    let time = started.elapsed();
    let mut said = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut said))?;
    ensure!(status.success(), "{status}: {}", said.trim());
    Ok(time)
}
