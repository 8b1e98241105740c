//! What runs in the guest: one steward for the pod, and a monitor for each process.
//!
//! Each reads frames from the shim on stdin, and reports on stderr. A monitor's stdout carries its
//! process's output, so that a reader who has gone cannot hold up the news of an exit. A message
//! there marks the output's end.

mod mounts;
mod pod_agent;
mod process_agent;
mod relay;
mod signals;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::mount_flags::{Restrictions, TreeRestrictions};
use crate::{rpc, set_oom_score};

pub const ROLE: &str = "run-in-guest";
pub const EXECUTABLE: &str = "/bin/shim";
pub const RUNTIME: &str = "/bin/runtime";
/// Where a kernel looks for the program that loads a module on demand. Hosts have it there too.
pub const MODPROBE: &str = "/sbin/modprobe";

/// How long containers have between SIGTERM and SIGKILL, when the VM is told to terminate.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(30);

const CGROUPS: &str = "/sys/fs/cgroup";

/// The first message.
#[derive(Serialize, Deserialize)]
pub enum Part {
    PodAgent,
    ProcessAgent(Launch),
    /// Ends all containers, and exits when their monitors have.
    Shutdown,
}

/// A container goes by a name of the shim's, which is also that of its directory and its cgroup.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub container: String,
    /// The OCI process to add to it. Without one, the container is created.
    pub exec: Option<Value>,
    pub has_stdin: bool,
    pub has_terminal: bool,
    /// What to sync when the process has ended: where the container has each, and where the guest does.
    pub writable_mounts: Vec<(String, PathBuf)>,
}

/// To a monitor, between the frames of its process's input.
#[derive(Serialize, Deserialize)]
pub enum Input {
    Resize { rows: u16, columns: u16 },
    End,
}

/// From a monitor, after the `Result` with its process's ID.
#[derive(Serialize, Deserialize)]
pub enum Report {
    OutOfMemory,
    Exited(u8),
    /// In place of `Exited`, with the cause.
    SyncFailed(String),
}

/// To the steward, which answers each with a `Result` of [`Files`].
#[derive(Serialize, Deserialize)]
pub enum PodRequest {
    /// Mounts a root or a volume that the host has put in the pod's share.
    Mount {
        path: PathBuf,
        restrictions: TreeRestrictions,
    },
    Unmount(PathBuf),
    MountDisk {
        container: String,
        node: PathBuf,
        restrictions: Restrictions,
    },
    UnmountDisk(String),
    /// Gives `MAJOR:MINOR` for each of these block devices.
    ReadNumbers(Vec<PathBuf>),
    SetUpNetwork(turnstile_pod_network::Plan),
    /// Loads the modules of iptables-legacy, which a kernel does not load on demand.
    LoadLegacyIptables,
    SetSysctls(BTreeMap<String, String>),
    Start(String),
    Signal {
        pid: i32,
        signal: i32,
    },
    SignalAll {
        container: String,
        signal: i32,
    },
    Pause(String),
    Resume(String),
    Update {
        container: String,
        resources: Value,
    },
    ReadCgroup {
        container: String,
        files: Vec<String>,
    },
    Delete(String),
}

/// Contents by name.
pub type Files = BTreeMap<String, String>;

pub fn serve() -> Result<()> {
    // When the guest runs out of memory, a container is to go.
    set_oom_score("-1000")?;
    // Without the standard library's buffers.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    match rpc::receive(&input)? {
        Part::PodAgent => pod_agent::serve(&input),
        Part::ProcessAgent(launch) => process_agent::serve(&launch, input),
        Part::Shutdown => signals::terminate_all(),
    }
}

/// Starts a copy of this executable in the guest, which then waits for its [`Part`].
pub fn command() -> turnstile_vmm::Command {
    turnstile_vmm::Command::new(EXECUTABLE).arg(ROLE).stdin(true)
}

/// The directory with its `config.json`.
pub fn bundle(container: &str) -> PathBuf {
    Path::new("/containers").join(container)
}

/// Where its root is, if that is a disk.
pub fn disk_root(container: &str) -> PathBuf {
    Path::new("/run/disks").join(container)
}

fn cgroup(container: &str) -> PathBuf {
    Path::new(CGROUPS).join(container)
}

fn runtime(verb: &str) -> Command {
    let mut command = Command::new(RUNTIME);
    // Its warnings would otherwise be taken for the container's.
    command.args(["--root", "/run/runtime", "--log", "/dev/null", verb]);
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(|| set_oom_score("0")) };
    command
}
