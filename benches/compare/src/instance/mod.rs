//! A VM that can be saved, restored and given a command, in whatever way its VMM has for that.

mod api;
mod directory;
pub mod linux;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use api::Api;
pub use directory::{VmDirectory, in_bench};
use serde_json::{Value, json};
use turnstile_harness::program::output_of;
use turnstile_harness::vmm::{Machine, Vmm};

use crate::contender::{Attachment, Memory, Runtime};
use crate::experiment::Trial;
use crate::guest::agent;
use crate::vm::{VSOCK_SOCKET, Vm};

const API_SOCKET: &str = "api";
/// The files of one of Firecracker's snapshots.
const STATE_FILE: &str = "state";
const MEMORY_FILE: &str = "memory";

/// A restored guest resets its vsock device, and with it a connection that has come just before.
const MAX_CONNECTIONS: usize = 3;

/// Dropping this kills the VMM.
pub struct Instance<'a> {
    pub vm: Vm,
    trial: Trial<'a>,
    directory: VmDirectory,
    api: Option<Api>,
    /// Whether Firecracker has yet to answer the request that restores it.
    is_loading: bool,
    /// The standard streams of a command in a peer's guest. Turnstile makes them its own.
    streams: Option<BufReader<UnixStream>>,
}

/// What a snapshot is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To be restored. The VM does not run on.
    Restore,
    /// As one of a series of diffs. The VM runs on.
    Diff,
}

impl<'a> Instance<'a> {
    /// Boots `machine`, with an API and the contender's kind of memory.
    pub fn boot(trial: Trial<'a>, machine: Machine) -> Result<Self> {
        let directory = VmDirectory::create(trial.bench)?;
        let machine = Machine { api_socket: Some(API_SOCKET), ..with_memory(trial, machine) };
        Self::spawn(trial, trial.contender.command(directory.path(), &machine)?, directory)
    }

    /// Starts to restore `snapshot` and to run it. Turnstile also starts `words` in it.
    pub fn restore(
        trial: Trial<'a>,
        directory: VmDirectory,
        snapshot: &Path,
        words: &[&str],
    ) -> Result<Self> {
        let mut command = Command::new(&trial.contender.program);
        command.current_dir(directory.path());
        match vmm_of(trial)? {
            Vmm::Turnstile { .. } => {
                command.arg("--restore").arg(snapshot);
                if !words.is_empty() {
                    command.arg("--").args(words);
                }
                // The working set is then this run's own.
                command.env("TURNSTILE_CACHE", trial.bench.directory().join("cache"));
                Self::spawn(trial, command, directory)
            }
            Vmm::Firecracker { pci, .. } => {
                command.args(["--api-sock", API_SOCKET, "--level", "Error"]);
                if pci {
                    command.arg("--enable-pci");
                }
                let memory = snapshot.join(MEMORY_FILE);
                let request = json!({
                    "snapshot_path": snapshot.join(STATE_FILE),
                    "mem_backend": { "backend_type": "File", "backend_path": memory },
                    "resume_vm": true,
                });
                let mut instance = Self::spawn(trial, command, directory)?;
                instance.api()?.send("PUT /snapshot/load", &request)?;
                instance.is_loading = true;
                Ok(instance)
            }
            Vmm::CloudHypervisor { .. } => {
                let is_lazy = trial.contender.attachment == Attachment::Saved(Memory::OnDemand);
                let mode = if is_lazy { "ondemand" } else { "copy" };
                let source = format!("source_url=file://{}", snapshot.display());
                command.arg("--restore");
                command.arg(format!("{source},memory_restore_mode={mode},resume=true"));
                Self::spawn(trial, command, directory)
            }
            Vmm::Qemu(_) => bail!("QEMU's snapshots are not measured"),
        }
    }

    fn spawn(trial: Trial<'a>, command: Command, directory: VmDirectory) -> Result<Self> {
        let vm = Vm::spawn(trial.bench, command)?;
        Ok(Self { vm, trial, directory, api: None, is_loading: false, streams: None })
    }

    /// Saves the VM in the new folder `snapshot`, and returns that folder's full path once it is
    /// on the disk.
    pub fn save(&mut self, snapshot: &Path, purpose: Purpose) -> Result<PathBuf> {
        let path = self.directory.path().join(snapshot);
        match vmm_of(self.trial)? {
            Vmm::Turnstile { .. } => {
                let flag = if purpose == Purpose::Diff { "--diff" } else { "--stop" };
                // A VM without `--id` is known by its process.
                let id = self.vm.pid().to_string();
                let mut command = Command::new(&self.trial.contender.program);
                output_of(command.args(["snapshot", &id]).arg(&path).arg(flag))?;
            }
            Vmm::Firecracker { .. } => {
                fs::create_dir(&path)?;
                // The first diff of a VM is whole, and unlike a full snapshot it is sparse.
                let request = json!({
                    "snapshot_type": "Diff",
                    "snapshot_path": snapshot.join(STATE_FILE),
                    "mem_file_path": snapshot.join(MEMORY_FILE),
                });
                let api = self.api()?;
                api.call("PATCH /vm", &json!({ "state": "Paused" }))?;
                api.call("PUT /snapshot/create", &request)?;
                if purpose == Purpose::Diff {
                    api.call("PATCH /vm", &json!({ "state": "Resumed" }))?;
                }
            }
            Vmm::CloudHypervisor { .. } if purpose == Purpose::Restore => {
                fs::create_dir(&path)?;
                let request =
                    json!({ "destination_url": format!("file://{}", snapshot.display()) });
                let api = self.api()?;
                api.call("PUT /api/v1/vm.pause", &Value::Null)?;
                api.call("PUT /api/v1/vm.snapshot", &request)?;
            }
            _ => bail!("the VMM has no such snapshot"),
        }
        Ok(path)
    }

    /// Has a peer's guest start `words`, and returns their first line of output.
    fn start_through_agent(&mut self, words: &[&str]) -> Result<String> {
        if std::mem::take(&mut self.is_loading) {
            self.api()?.check_response().context("PUT /snapshot/load")?;
        }
        // The command does not wait for the VMM's `OK`, which saves the peers a round trip.
        let request = format!("CONNECT {}\n{}\n", agent::PORT, json!(words));
        for _ in 0..MAX_CONNECTIONS {
            let mut socket = self.directory.connect(VSOCK_SOCKET, &mut self.vm)?;
            socket.write_all(request.as_bytes())?;
            let mut streams = BufReader::new(socket);
            if let Some(Ok(line)) = (&mut streams).lines().nth(1) {
                self.streams = Some(streams);
                return Ok(line);
            }
        }
        bail!("the guest's agent does not answer")
    }

    /// Sends a line to the command, and checks that it answers with `expected`.
    pub fn exchange(&mut self, line: &str, expected: &str) -> Result<()> {
        let answer = match &mut self.streams {
            Some(streams) => {
                streams.get_mut().write_all(format!("{line}\n").as_bytes())?;
                streams.lines().next().context("the command has ended")??
            }
            None => {
                self.vm.send(line);
                self.vm.next_line()?
            }
        };
        ensure!(answer == expected, "the command said `{answer}`, and not `{expected}`");
        Ok(())
    }

    fn api(&mut self) -> Result<&mut Api> {
        let api = match self.api.take() {
            Some(api) => api,
            None => Api::new(self.directory.connect(API_SOCKET, &mut self.vm)?),
        };
        Ok(self.api.insert(api))
    }
}

/// The contender's snapshot of the guest called `guest`, as its VMMs name it, and whether that has
/// yet to be made.
pub fn snapshot_of(trial: Trial<'_>, guest: &str) -> (PathBuf, bool) {
    let name = format!("{}-{guest}", trial.contender.name);
    (in_bench(&name), !trial.bench.directory().join(&name).exists())
}

fn with_memory(trial: Trial<'_>, machine: Machine) -> Machine {
    let shared_memory = trial.contender.attachment == Attachment::Saved(Memory::Shared);
    Machine { shared_memory, ..machine }
}

fn vmm_of(trial: Trial<'_>) -> Result<Vmm> {
    let Runtime::Vm(vmm) = trial.contender.runtime else { bail!("the load needs a VM") };
    Ok(vmm)
}
