//! What the shim asks of the VM's process.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The first request. The reply is the directory with the kernel's modules, if there is one.
#[derive(Serialize, Deserialize)]
pub struct BootRequest {
    /// The VM's name in `turnstile top`.
    pub name: String,
    pub network_namespace: Option<PathBuf>,
    /// The library's `VmConfig`, as JSON.
    pub config: String,
}

/// A request once the VM runs. The reply is a device's ID unless the variant says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum VmRequest {
    /// Starts a copy of the shim in the guest. The reply is `()`, and then the copy's streams.
    SpawnAgent,
    /// The image's descriptor follows the request.
    AddDisk(PathBuf),
    AddDevice(String),
    FindDevice(String),
    /// The reply is the paths of the device's disks in the guest.
    DisksOf(String),
    /// The reply is `()`.
    Remove(String),
}
