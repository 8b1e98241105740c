//! A user without privileges, whose VMs no other test sees.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use turnstile_lab::{Output, Process, eventually};

use super::Scratch;

/// The user is this one in a user namespace, without capabilities, and so can still open `/dev/kvm`.
/// Dropping this kills the VMs that are left.
pub struct User {
    pub scratch: Scratch,
    runtime_dir: TempDir,
}

impl User {
    pub fn new() -> Self {
        Self { scratch: Scratch::new(), runtime_dir: TempDir::new().expect("create a directory") }
    }

    /// Where the user's control sockets and logs are.
    pub fn control_dir(&self) -> PathBuf {
        self.runtime_dir.path().join("turnstile")
    }

    /// Runs a line of shell, in which `"$@"` is `turnstile` with `args`.
    pub fn shell(&self, line: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--map-user=4321", "--map-group=4321", "sh", "-c", line, "sh"]);
        command.arg(env!("CARGO_BIN_EXE_turnstile")).args(args);
        command.current_dir(self.scratch.path("")).env("XDG_RUNTIME_DIR", self.runtime_dir.path());
        command.env("TURNSTILE_CACHE", self.scratch.path("cache"));
        command
    }

    pub fn turnstile(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        self.shell(r#"exec "$@""#, args)
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        Process::run(&mut self.turnstile(args))
    }

    /// Starts `vm`, which is one of [`Scratch`]'s, and returns once its log has `text`.
    #[track_caller]
    pub fn detach(&self, vm: &Command, id: &str, text: &str) {
        let output = Process::run(self.turnstile(vm.get_args()).args(["--detach", "--id", id]));
        assert_eq!(output.assert_code(0).stdout, format!("{id}\n"));
        eventually(text, || self.run(&["logs", id]).stdout.contains(text).then_some(()));
    }

    /// What `ps --all --json` lists.
    pub fn vms(&self) -> Vec<Value> {
        serde_json::from_str(&self.run(&["ps", "--all", "--json"]).stdout).unwrap_or_default()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        for vm in self.vms() {
            if let Some(pid) =
                vm["pid"].as_i64().and_then(|pid| Pid::from_raw(pid.try_into().ok()?))
            {
                // The VM may have ended meanwhile.
                let _ = kill_process(pid, Signal::KILL);
            }
        }
    }
}
