//! What the shim asks of the VM's process.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What the process is for.
#[derive(Serialize, Deserialize)]
pub enum FirstRequest {
    /// The reply is [`Booted`], or `None` for a template that cannot be opened. Another request then follows.
    Boot(BootRequest),
    /// The reply is `()`, and the process ends.
    SaveTemplate(TemplateRequest),
}

#[derive(Serialize, Deserialize)]
pub struct TemplateRequest {
    /// The library's `VmConfig`, as JSON.
    pub config: String,
    /// The files of the pod's directory that the guest is to keep in its memory.
    pub programs: Vec<PathBuf>,
    pub snapshot: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct BootRequest {
    /// The VM's name in `turnstile top`.
    pub name: String,
    pub apparmor_profile: Option<String>,
    /// The library's `VmConfig`, as JSON.
    pub config: String,
    /// The snapshot to restore, of a VM that differs from `config` only in its taps.
    pub template: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Booted {
    /// The directory with the modules of the guest's kernel.
    pub modules: Option<PathBuf>,
    /// The ID of the control socket.
    pub id: Option<String>,
}

/// What a disk holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskUse {
    /// A root that goes with its container.
    Root,
    Volume,
    ReadOnlyVolume,
}

/// A request once the VM runs. The reply is a device's ID unless the variant says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum VmRequest {
    /// Starts a copy of the shim in the guest. The reply is `()`, and then the copy's streams.
    SpawnAgent,
    /// The image's descriptor follows the request.
    AddDisk(PathBuf, DiskUse),
    /// The descriptor of a queue of the tap follows the request.
    AddNet {
        tap: String,
        mac: [u8; 6],
    },
    /// Has the guest plug this many MiB, or start to unplug the rest. The reply is `()`.
    PlugMemory(u64),
    /// The reply is a further PID that leads to the VM's process.
    AddPid,
    /// The reply is `()`.
    RemovePid(u32),
    AddDevice(String),
    FindDevice(String),
    /// The reply is the paths of the device's disks in the guest.
    DisksOf(String),
    /// The reply is `()`.
    Remove(String),
}
