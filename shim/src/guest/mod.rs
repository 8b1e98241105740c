//! What runs in the guest, on top of PID 1: one agent for the pod, and one for each process.

mod memory_root;
mod memory_volume;
mod mounts;
mod pod_agent;
mod port_forward;
mod process_agent;
mod processes;
mod projection;
pub mod protocol;
mod relay;
mod signals;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use self::protocol::Role;
use crate::{oom, rpc};

pub const ROLE: &str = "run-in-guest";
pub const EXECUTABLE: &str = "/bin/shim";
pub const RUNTIME: &str = "/bin/runtime";
/// Where a kernel looks for the program that loads a module on demand. Hosts have it there too.
pub const MODPROBE: &str = "/sbin/modprobe";
/// Each distribution builds modprobe to look in one of these.
pub const MODULES: [&str; 2] = ["/lib/modules", "/usr/lib/modules"];
pub const VOLUMES: &str = "/volumes";
const CONTAINERS: &str = "/containers";

/// How long containers have between SIGTERM and SIGKILL, when the VM is told to terminate.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(30);

const CGROUPS: &str = "/sys/fs/cgroup";

pub fn serve() -> Result<()> {
    // When the guest runs out of memory, the kernel must kill a container and not its agent.
    oom::set_score("-1000")?;
    // A plain file has no buffer, which would read ahead of a frame.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let output = || io::stdout().as_fd().try_clone_to_owned().map(File::from);
    match rpc::receive(&input)? {
        Role::PodAgent => pod_agent::serve(&input),
        Role::ProcessAgent(config) => process_agent::serve(&config, input),
        Role::Connect(port) => Ok(port_forward::relay(port, input, output()?)?),
        Role::DnsRelay => Ok(turnstile_pod_network::relay_dns_in_guest(input, output()?)?),
        Role::MoveToMemory(programs) => memory_root::enter(&programs),
        Role::Shutdown => signals::terminate_all(),
    }
}

/// The command that starts a copy of this executable in the guest, which then waits for its
/// [`Role`].
pub fn command() -> turnstile_vmm::Command {
    turnstile_vmm::Command::new(EXECUTABLE).arg(ROLE).stdin(true)
}

/// The directory with a container's `config.json`.
pub fn bundle(container: &str) -> PathBuf {
    Path::new(CONTAINERS).join(container)
}

/// Where a container's root is, if that is a disk.
pub fn disk_root(container: &str) -> PathBuf {
    Path::new("/run/disks").join(container)
}

fn cgroup(container: &str) -> PathBuf {
    Path::new(CGROUPS).join(container)
}

/// The OCI runtime, with the score that the processes which it makes are to inherit.
fn runtime(verb: &str, oom_score_adj: i64) -> Command {
    let mut command = Command::new(RUNTIME);
    // The runtime's warnings would otherwise be taken for the container's.
    command.args(["--root", "/run/runtime", "--log", "/dev/null", verb]);
    let score = oom_score_adj.to_string();
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(move || oom::set_score(&score)) };
    command
}
