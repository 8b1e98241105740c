//! What PID 1 is to make of the guest, beyond mounting its root.

use std::ffi::OsString;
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
    /// Whether writes to the root go to a layer on top of it.
    pub ephemeral: bool,
    /// The index of the disk whose ext4 holds that layer, which is otherwise in the guest's memory.
    pub layer_disk: Option<usize>,
    /// How commands run, if the root is a container image.
    pub image: Option<ImageDefaults>,
    /// The disk with the kernel's modules.
    pub modules: Option<ModulesDisk>,
    /// The shares and disks to mount.
    pub mounts: Vec<Mount>,
    /// The network interfaces to bring up.
    pub interfaces: Vec<Interface>,
    /// The interface whose other end is Turnstile's own network.
    pub user_network: Option<UserNetwork>,
    /// The real devices to wait for.
    pub passthrough: Passthrough,
    /// How long a shutdown may take, if not [`DEFAULT_STOP_TIMEOUT`].
    pub stop_timeout: Option<Duration>,
}

/// What a container image says of the commands that run in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageDefaults {
    /// The variables, each as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The working directory.
    pub workdir: Option<String>,
    /// `USER[:GROUP]`.
    pub user: Option<String>,
}

/// A disk whose ext4 holds what belongs in `/lib/modules/RELEASE`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModulesDisk {
    /// The disk's index among the guest's.
    pub index: usize,
    /// The kernel's release.
    pub release: String,
}

/// What the guest must know of `--net user`, besides its [`Interface`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserNetwork {
    /// The address of the interface.
    pub mac: [u8; 6],
    /// The text of `/etc/resolv.conf`.
    pub resolv_conf: String,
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

/// A share or a disk, and its place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// What is mounted.
    pub source: MountSource,
    /// The mount point: an absolute path, in UTF-8.
    pub target: PathBuf,
    /// Whether the host refuses changes.
    pub read_only: bool,
}

/// What a [`Mount`] shows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountSource {
    /// A virtio-fs device.
    Share {
        /// The share's tag.
        tag: String,
        /// Whether files are mapped through the DAX window.
        dax: bool,
        /// The name of the one file to mount, in place of the whole share.
        file: Option<OsString>,
    },
    /// The disk with this index among the guest's.
    Disk(usize),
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
        } else if self.user_network.is_some() {
            names.push("etc");
        }
        if self.modules.is_some() {
            names.push("lib");
        }
        for mount in &self.mounts {
            let directory = match mount.source {
                MountSource::Share { file: Some(_), .. } => mount.target.parent(),
                _ => Some(mount.target.as_path()),
            };
            if let Some(Component::Normal(top)) = directory.and_then(|it| it.components().nth(1))
                && let Some(top) = top.to_str()
                && !names.contains(&top)
            {
                names.push(top);
            }
        }
        names
    }

    /// The paths that the server of a shared root must make up if they are missing.
    pub fn stand_ins(&self) -> Vec<String> {
        let mut paths: Vec<_> = self.mount_points().into_iter().map(String::from).collect();
        if let Some(ModulesDisk { release, .. }) = &self.modules {
            // `/lib` is often a link to the second.
            for lib in ["lib", "usr/lib"] {
                paths.extend([format!("{lib}/modules"), format!("{lib}/modules/{release}")]);
            }
        }
        if self.user_network.is_some() {
            paths.push("etc/resolv.conf".into());
        }
        paths
    }
}
