//! Runs the OCI hooks that belong to the host. Docker and nerdctl set up a network with them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Deserialize;
use serde_json::json;
use turnstile_sys::ChildGuard;

use crate::spec::Spec;

/// A file in the bundle. Whoever removes it, the shim or its `delete` command, runs `poststop`.
const POSTSTOP_IS_DUE: &str = "poststop-is-due";

const MAX_OUTPUT_BYTES: u64 = 4000;

/// Dropping this runs the `poststop` hooks, if those of the creation have run.
pub struct Hooks {
    stages: Stages,
    id: String,
    bundle: PathBuf,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stages {
    prestart: Vec<Hook>,
    create_runtime: Vec<Hook>,
    poststart: Vec<Hook>,
    poststop: Vec<Hook>,
}

#[derive(Deserialize)]
struct Hook {
    path: PathBuf,
    #[serde(default)]
    args: Vec<String>,
    env: Option<Vec<String>>,
    timeout: Option<u64>,
}

impl Hooks {
    pub fn new(id: &str, spec: &Spec) -> Result<Self> {
        Ok(Self {
            stages: Option::deserialize(spec.hooks()).context("hooks")?.unwrap_or_default(),
            id: id.into(),
            bundle: std::path::absolute(spec.bundle())?,
            annotations: spec.annotations(),
        })
    }

    /// Runs `prestart` and `createRuntime` for the container that the host knows as `pid`.
    pub fn run_at_creation(&self, pid: u32) -> Result<()> {
        if !self.stages.poststop.is_empty() {
            File::create(self.bundle.join(POSTSTOP_IS_DUE))?;
        }
        for hook in self.stages.prestart.iter().chain(&self.stages.create_runtime) {
            self.run(hook, "creating", pid)?;
        }
        Ok(())
    }

    pub fn run_after_start(&self, pid: u32) {
        self.run_each(&self.stages.poststart, "running", pid);
    }

    /// The specification has a failure of these stages logged, and no more.
    fn run_each(&self, hooks: &[Hook], status: &str, pid: u32) {
        for hook in hooks {
            if let Err(error) = self.run(hook, status, pid) {
                log::warn!("{error:#}");
            }
        }
    }

    fn run(&self, hook: &Hook, status: &str, pid: u32) -> Result<()> {
        let Self { id, bundle, annotations, .. } = self;
        let state = json!({
            "ociVersion": "1.0.2",
            "id": id,
            "status": status,
            "pid": pid,
            "bundle": bundle,
            "annotations": annotations,
        });
        let mut command = Command::new(&hook.path);
        command.current_dir(bundle);
        if let [name, args @ ..] = &hook.args[..] {
            command.arg0(name).args(args);
        }
        if let Some(variables) = &hook.env {
            command.env_clear().envs(variables.iter().filter_map(|it| it.split_once('=')));
        }
        let timeout = hook.timeout.map(Duration::from_secs);
        execute(command, &state.to_string(), timeout)
            .with_context(|| format!("the hook {} has failed", hook.path.display()))
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        if fs::remove_file(self.bundle.join(POSTSTOP_IS_DUE)).is_ok() {
            self.run_each(&self.stages.poststop, "stopped", 0);
        }
    }
}

/// The streams are files, since a daemon that the hook leaves behind would keep a pipe open.
fn execute(mut command: Command, input: &str, timeout: Option<Duration>) -> Result<()> {
    let new_file = || io::Result::Ok(File::from(memfd_create("hook", MemfdFlags::CLOEXEC)?));
    let mut stdin = new_file()?;
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    let mut output = new_file()?;
    command.stdin(stdin).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = ChildGuard::from(command.spawn()?);
    let status = match timeout {
        Some(timeout) => child.wait_timeout(timeout)?.context("it has timed out")?,
        None => child.wait()?,
    };
    let mut said = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut said)?;
    ensure!(status.success(), "{status}: {}", String::from_utf8_lossy(&said).trim_end());
    Ok(())
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn hooks(bundle: &TempDir, stages: &serde_json::Value) -> Hooks {
        let spec = json!({ "root": {}, "linux": {}, "hooks": stages });
        fs::write(bundle.path().join("config.json"), spec.to_string()).unwrap();
        Hooks::new("box", &Spec::load(bundle.path()).unwrap()).unwrap()
    }

    fn shell(script: &str) -> serde_json::Value {
        json!([{ "path": "/bin/sh", "args": ["sh", "-c", script], "env": ["A=b"] }])
    }

    #[test]
    fn a_hook_gets_the_state_and_poststop_runs_once_even_after_a_failure() {
        let bundle = TempDir::new().unwrap();
        let stages = json!({
            "createRuntime": shell("read -r state; echo $A $state >&2; exit 3"),
            "poststop": shell("echo stopped >> log"),
        });
        let error = format!("{:#}", hooks(&bundle, &stages).run_at_creation(7).unwrap_err());
        assert!(error.contains("status: 3: b {") && error.contains("\"pid\":7"), "{error}");
        drop(hooks(&bundle, &stages));
        assert_eq!(fs::read_to_string(bundle.path().join("log")).unwrap(), "stopped\n");
    }

    #[test]
    fn a_hook_that_outlasts_its_timeout_is_killed() {
        let mut command = Command::new("sleep");
        command.arg("1000");
        let error = execute(command, "", Some(Duration::from_millis(1))).unwrap_err();
        assert_eq!(error.to_string(), "it has timed out");
    }
}
