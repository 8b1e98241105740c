//! Commands in a Linux guest, booted or restored.
//!
//! Turnstile runs a command itself. The peers cannot, so their guests have the least agent that
//! can as their init: see [`crate::guest::agent`].

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use turnstile_harness::program::output_of;
use turnstile_harness::vmm::{Device, DiskMode, Machine};

use super::{Instance, Purpose, VmDirectory, in_bench, snapshot_of, with_memory};
use crate::experiment::Trial;
use crate::guest::agent;
use crate::guest_files::{AGENT_INITRD, AGENT_ROOT, GREETING, GREETING_FILE, TASK_INIT};
use crate::vm::{KERNEL_PANIC, MEMORY_MIB, VSOCK_SOCKET};

/// Prints [`GREETING`] and then copies its input, so that its VM stays for the counters to be read.
pub const GREET_AND_WAIT: &[&str] = &["cat", GREETING_FILE, "-"];

/// What a boot has left for the background is done by then.
const SETTLE: Duration = Duration::from_secs(1);

/// Ends a VM that Turnstile runs in the background, if that is still there.
struct Detached<'a> {
    program: &'a Path,
    id: String,
}

impl Drop for Detached<'_> {
    fn drop(&mut self) {
        // As a rule the VM has ended with its snapshot, and then this fails.
        let _ = output_of(Command::new(self.program).args(["stop", &self.id]));
    }
}

/// A guest on the read-only [`AGENT_ROOT`].
pub fn machine(trial: Trial<'_>, memory_mib: u64) -> Result<Machine> {
    let linux = trial.bench.linux()?;
    let is_turnstile = trial.contender.is_turnstile();
    let image = in_bench(AGENT_ROOT);
    let mut machine = Machine {
        kernel: linux.kernel.clone(),
        cmdline: linux.parameters.clone(),
        cpus: 1,
        memory_mib,
        devices: vec![Device::Disk { image, mode: DiskMode::ReadOnly, is_root: is_turnstile }],
        ..Machine::default()
    };
    if !is_turnstile {
        machine.initrd = Some(in_bench(AGENT_INITRD));
        machine.cmdline += &format!(" root=/dev/vda ro init={TASK_INIT} -- --agent");
        machine.devices.push(Device::Vsock(VSOCK_SOCKET));
    }
    Ok(with_memory(trial, machine))
}

/// Boots `machine`, and returns once `words` have printed [`GREETING`] in it.
pub fn boot<'a>(trial: Trial<'a>, machine: Machine, words: &[&str]) -> Result<Instance<'a>> {
    let mut instance;
    if trial.contender.is_turnstile() {
        let directory = VmDirectory::create(trial.bench)?;
        let mut command = trial.contender.command(directory.path(), &machine)?;
        command.arg("--").args(words);
        instance = Instance::spawn(trial, command, directory)?;
    } else {
        instance = Instance::boot(trial, machine)?;
        wait_for_agent(&mut instance)?;
    }
    wait_for_greeting(&mut instance, words)?;
    Ok(instance)
}

/// Restores `snapshot`, and returns once [`GREET_AND_WAIT`] has printed its greeting in it.
pub fn restore<'a>(
    trial: Trial<'a>,
    directory: VmDirectory,
    snapshot: &Path,
) -> Result<Instance<'a>> {
    let mut instance = Instance::restore(trial, directory, snapshot, GREET_AND_WAIT)?;
    wait_for_greeting(&mut instance, GREET_AND_WAIT)?;
    Ok(instance)
}

/// The contender's snapshot of an idle guest that has run `cat` once. It has been restored before,
/// so its pages are in the host's cache, and Turnstile has its working set.
pub fn warm_snapshot(trial: Trial<'_>) -> Result<PathBuf> {
    let (snapshot, is_missing) = snapshot_of(trial, "linux");
    if !is_missing {
        return Ok(snapshot);
    }
    let machine = machine(trial, MEMORY_MIB)?;
    let greet = ["cat", GREETING_FILE];
    if trial.contender.is_turnstile() {
        save_detached(trial, &machine, &greet, &snapshot)?;
    } else {
        let mut instance = boot(trial, machine, &greet)?;
        instance.streams = None;
        thread::sleep(SETTLE);
        instance.save(&snapshot, Purpose::Restore)?;
    }
    let first = restore(trial, VmDirectory::create(trial.bench)?, &snapshot)?;
    if trial.contender.is_turnstile() {
        first.vm.finish()?;
    }
    // No write-back may fall into a trial.
    rustix::fs::sync();
    Ok(snapshot)
}

/// Warms and saves a guest as a user of Turnstile does.
fn save_detached(
    trial: Trial<'_>,
    machine: &Machine,
    words: &[&str],
    snapshot: &Path,
) -> Result<()> {
    let directory = VmDirectory::create(trial.bench)?;
    let vm =
        Detached { program: &trial.contender.program, id: format!("compare-{}", process::id()) };
    let mut start = trial.contender.command(directory.path(), machine)?;
    output_of(start.args(["--detach", "--id", &vm.id]))?;
    output_of(Command::new(vm.program).args(["exec", &vm.id, "--"]).args(words))?;
    thread::sleep(SETTLE);
    let path = directory.path().join(snapshot);
    output_of(Command::new(vm.program).args(["snapshot", &vm.id]).arg(path).arg("--stop"))?;
    Ok(())
}

fn wait_for_agent(instance: &mut Instance<'_>) -> Result<()> {
    let mut earlier = String::new();
    loop {
        let line = instance.vm.next_line()?;
        if line.ends_with(agent::READY) {
            return Ok(());
        }
        ensure!(!line.contains(KERNEL_PANIC), "{earlier}");
        earlier = line;
    }
}

/// Turnstile has been given `words` already.
fn wait_for_greeting(instance: &mut Instance<'_>, words: &[&str]) -> Result<()> {
    let line = if instance.trial.contender.is_turnstile() {
        instance.vm.next_line()?
    } else {
        instance.start_through_agent(words)?
    };
    ensure!(line == GREETING, "the command said `{line}`");
    Ok(())
}
