//! What PID 1 is to make of the guest, beyond mounting its root.

use std::net::IpAddr;
use std::path::{Component, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Reads as 1 once the host has the passed-through devices ready, and shows them from then on. A
/// write says that the guest can use them.
pub const PASSTHROUGH_PORT: u16 = 0x521;

/// How long a guest has to shut down, unless it is told otherwise.
pub const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings that the host puts in the initramfs. The default is a plain boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// Whether PID 1 runs the host's commands, in place of an init or a shell.
    pub agent: bool,
    /// Whether writes to the root go to a layer in the guest's memory.
    pub ephemeral: bool,
    /// The shares to mount.
    pub mounts: Vec<Mount>,
    /// The network interfaces to bring up.
    pub interfaces: Vec<Interface>,
    /// The real devices to wait for.
    pub passthrough: Passthrough,
    /// How long a shutdown may take, if not [`DEFAULT_STOP_TIMEOUT`].
    pub stop_timeout: Option<Duration>,
}

/// The devices of the host's that the guest drives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Passthrough {
    /// The devices, in their order on the bus.
    pub devices: Vec<Device>,
    /// Whether the kernel has booted without them, and they must be asked for at
    /// [`PASSTHROUGH_PORT`].
    pub is_hidden: bool,
}

/// A passed-through device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// The device's place on the guest's bus.
    pub slot: usize,
    /// What the user calls the device.
    pub name: String,
    /// The addresses of the device's interface, each with the length of its prefix.
    pub addresses: Vec<(IpAddr, u8)>,
    /// The default routes of the device's interface.
    pub gateways: Vec<IpAddr>,
    /// How long the driver may take. Zero means that nobody waits for it.
    pub timeout: Duration,
}

/// A share, and its place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The share's virtio-fs tag.
    pub tag: String,
    /// The mount point: an absolute path, in UTF-8.
    pub target: PathBuf,
    /// Whether files are mapped through the DAX window.
    pub dax: bool,
    /// Whether the host refuses changes.
    pub read_only: bool,
}

/// A network interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// The address by which the interface is found.
    pub mac: [u8; 6],
    /// The IP addresses, each with the length of its prefix.
    pub addresses: Vec<(IpAddr, u8)>,
    /// The gateways of the default routes.
    pub gateways: Vec<IpAddr>,
}

impl Setup {
    /// How long processes have between SIGTERM and SIGKILL. The rest of the time is for the disks.
    pub fn kill_timeout(&self) -> Duration {
        self.stop_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT) / 3 * 2
    }

    /// The directories at the top of the root on or below which something is mounted.
    pub fn mount_points(&self) -> Vec<&str> {
        let mut names = vec!["dev", "proc", "sys"];
        if self.agent {
            names.extend(["etc", "run", "tmp"]);
        }
        for mount in &self.mounts {
            if let Some(Component::Normal(top)) = mount.target.components().nth(1)
                && let Some(top) = top.to_str()
                && !names.contains(&top)
            {
                names.push(top);
            }
        }
        names
    }
}
