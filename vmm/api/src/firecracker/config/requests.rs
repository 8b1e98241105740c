//! What requests ask for, and those of their bodies that are no part of a configuration.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Deserializer};

use super::CpuConfig;
use super::objects::*;

/// A part of the configuration. It comes before the start, unless it is a device that can be added.
#[derive(Clone, Debug)]
pub enum Setting {
    BootSource(BootSource),
    Machine(Machine),
    MachineChange(Machine),
    Cpu(CpuConfig),
    Drive(Drive),
    Pmem(Pmem),
    Interface(Interface),
    Vsock(Vsock),
    Entropy(Entropy),
    Balloon(Balloon),
    Memory(MemoryHotplug),
    Mmds(Mmds),
    Serial(Serial),
    Logger(Logger),
    Metrics(Metrics),
    Share(Share),
    Device(Device),
}

/// A change to a VM that has started.
#[derive(Debug)]
pub enum Change {
    Pause,
    Resume,
    CtrlAltDel,
    FlushMetrics,
    Drive(DriveChange),
    Pmem(PmemChange),
    Interface(InterfaceChange),
    Remove(DeviceName),
    BalloonSize(u32),
    BalloonInterval(u16),
    StartHinting { acknowledge_on_stop: bool },
    StopHinting,
    MemorySize(u64),
    Snapshot(SnapshotCreate),
}

/// A device that can come and go, by the ID that the API knows it by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceName {
    Drive(String),
    Pmem(String),
    Interface(String),
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveChange {
    pub drive_id: String,
    pub path_on_host: Option<PathBuf>,
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PmemChange {
    pub id: String,
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InterfaceChange {
    pub iface_id: String,
    pub rx_rate_limiter: Option<RateLimiter>,
    pub tx_rate_limiter: Option<RateLimiter>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotCreate {
    pub snapshot_path: PathBuf,
    pub mem_file_path: PathBuf,
    #[serde(default)]
    pub snapshot_type: SnapshotType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum SnapshotType {
    #[default]
    Full,
    Diff,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotLoad {
    pub snapshot_path: PathBuf,
    pub mem_file_path: Option<PathBuf>,
    pub mem_backend: Option<MemoryBackend>,
    #[serde(default)]
    pub track_dirty_pages: bool,
    #[serde(default)]
    pub enable_diff_snapshots: bool,
    #[serde(default)]
    pub resume_vm: bool,
    #[serde(default, deserialize_with = "list")]
    pub network_overrides: Vec<NetworkOverride>,
    pub vsock_override: Option<VsockOverride>,
    #[serde(default)]
    pub clock_realtime: bool,
    pub huge_pages: Option<RestoredPages>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryBackend {
    pub backend_type: BackendType,
    pub backend_path: PathBuf,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub enum BackendType {
    File,
    Uffd,
}

#[derive(Debug, Deserialize)]
pub struct NetworkOverride {
    pub iface_id: String,
    pub host_dev_name: String,
}

#[derive(Debug, Deserialize)]
pub struct VsockOverride {
    pub uds_path: PathBuf,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub enum RestoredPages {
    #[default]
    Snapshot,
    None,
    Transparent,
    #[serde(rename = "2M")]
    Hugetlb,
}

impl Setting {
    /// The device that this sets, if it is one that can be added to a running VM.
    pub fn device_name(&self) -> Option<DeviceName> {
        match self {
            Self::Drive(drive) => Some(DeviceName::Drive(drive.drive_id.clone())),
            Self::Pmem(pmem) => Some(DeviceName::Pmem(pmem.id.clone())),
            Self::Interface(net) => Some(DeviceName::Interface(net.iface_id.clone())),
            _ => None,
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drive(id) => write!(formatter, "the drive {id}"),
            Self::Pmem(id) => write!(formatter, "the pmem device {id}"),
            Self::Interface(id) => write!(formatter, "the interface {id}"),
        }
    }
}

impl SnapshotLoad {
    /// Where the memory is, by whichever of the two keys is given.
    pub fn memory(&self) -> Result<(BackendType, &Path)> {
        match (&self.mem_backend, &self.mem_file_path) {
            (Some(backend), None) => Ok((backend.backend_type, &backend.backend_path)),
            (None, Some(path)) => Ok((BackendType::File, path)),
            _ => bail!("the body needs either mem_backend or mem_file_path"),
        }
    }
}

impl RestoredPages {
    /// Returns `None` for the pages that the saved VM had.
    pub fn choice(self) -> Option<HugePages> {
        match self {
            Self::Snapshot => None,
            Self::None => Some(HugePages::None),
            Self::Transparent => Some(HugePages::Transparent),
            Self::Hugetlb => Some(HugePages::Hugetlb),
        }
    }
}

/// Reads a list that may be null, which is how Go writes an empty one.
pub(super) fn list<'a, D: Deserializer<'a>, T: Deserialize<'a>>(
    source: D,
) -> Result<Vec<T>, D::Error> {
    Option::deserialize(source).map(Option::unwrap_or_default)
}
