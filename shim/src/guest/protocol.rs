//! What the shim and its agents in the guest say to each other.
//!
//! An agent reads frames on stdin, and replies and reports on stderr. A process agent's stdout
//! carries its process's output, so that a reader who has gone cannot hold up the news of an exit.
//!
//! A frame of a process's input or output starts with [`DATA`], [`ERRORS`] or [`RESIZE`]. An empty
//! frame ends the stream.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::mount_flags::{Restrictions, TreeRestrictions};

/// Bytes of stdin or stdout follow.
pub const DATA: u8 = 0;
/// Bytes of stderr follow.
pub const ERRORS: u8 = 1;
/// The terminal's rows and columns follow, each as a little-endian `u16`.
pub const RESIZE: u8 = 2;

/// The link by which the kubelet makes a version of a ConfigMap or a Secret the current one.
pub const CURRENT_VERSION: &str = "..data";

/// The first message to a copy of the shim in the guest.
#[derive(Serialize, Deserialize)]
pub enum Role {
    /// Serve each [`PodRequest`].
    PodAgent,
    /// Start a process, reply with its ID, and then send each [`ProcessEvent`].
    ProcessAgent(ProcessConfig),
    /// Connect stdin and stdout to this TCP port of the guest's loopback.
    Connect(u16),
    /// Stand in for Docker's DNS server.
    DnsRelay,
    /// Make a root in memory with these files the guest's, and exit.
    MoveToMemory(Vec<PathBuf>),
    /// End all containers, and exit when their process agents have.
    Shutdown,
}

/// A process to start. This is not `Debug`, because `exec` holds the environment.
#[derive(Serialize, Deserialize)]
pub struct ProcessConfig {
    /// The shim's name for the container, which is also that of its directory and its cgroup.
    pub container: String,
    /// The OCI process to add to the container, as JSON. `None` creates the container.
    pub exec: Option<String>,
    pub oom_score_adj: i64,
    pub has_stdin: bool,
    pub has_terminal: bool,
    /// What to sync when the process has ended.
    pub writable_mounts: Vec<WritableMount>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WritableMount {
    /// Where the container has the mount.
    pub destination: String,
    /// Where the guest has the mount.
    pub source: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum ProcessEvent {
    OutOfMemory,
    Exited(u8),
    /// The process has ended, but its data did not reach the host, for this cause.
    SyncFailed(String),
}

/// A request to the pod agent. The reply is `()` unless the variant says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum PodRequest {
    /// Mounts a root or a volume that the host has put in the pod's share.
    Mount {
        path: PathBuf,
        restrictions: TreeRestrictions,
    },
    Unmount(PathBuf),
    /// Makes `target` a directory or a file of a volume in the guest's memory.
    MountMemory {
        volume: MemoryVolume,
        target: PathBuf,
    },
    /// Makes `version`, a directory in the shared volume `source`, the contents of `target`.
    Project {
        source: PathBuf,
        version: PathBuf,
        target: PathBuf,
    },
    RemoveProjection(PathBuf),
    SetOnlineCpus(u32),
    MountDisk {
        container: String,
        node: PathBuf,
        restrictions: Restrictions,
    },
    UnmountDisk(String),
    /// The reply is the major and the minor number of this block device.
    ReadDeviceNumbers(PathBuf),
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
    /// Sets the OCI resources, which are JSON.
    Update {
        container: String,
        resources: String,
    },
    /// The reply is the [`CgroupFiles`] that exist.
    ReadCgroup {
        container: String,
        files: Vec<String>,
    },
    /// The reply is a list of [`ProcessEntry`].
    ListProcesses(String),
    Delete(String),
}

/// An `emptyDir` in memory, or a `subPath` of one.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryVolume {
    /// The same for all mounts of one volume.
    pub id: u64,
    /// For the tmpfs, which is mounted when it is first used and lasts as long as the pod.
    pub options: String,
    pub sub_path: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct ProcessEntry {
    pub pid: u32,
    pub uid: u32,
    pub command: String,
}

/// The contents of a cgroup's files, by name.
pub type CgroupFiles = BTreeMap<String, String>;
