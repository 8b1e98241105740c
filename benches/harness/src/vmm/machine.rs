//! What each VMM is asked for.

use std::path::PathBuf;

/// A VM with a serial console on standard output. No path may hold a comma, which VMMs escape
/// each in its own way.
#[derive(Default)]
pub struct Machine {
    pub kernel: PathBuf,
    pub initrd: Option<PathBuf>,
    /// Turnstile adds this to its own parameters, and Firecracker uses its own if this is empty.
    pub cmdline: String,
    pub cpus: usize,
    pub memory_mib: u64,
    /// Whether the memory is a shared mapping even if no device needs that. Firecracker has none.
    pub shared_memory: bool,
    /// Where a peer serves its API, for snapshots. Firecracker then tracks dirty pages.
    pub api_socket: Option<&'static str>,
    pub devices: Vec<Device>,
}

#[derive(Debug)]
pub enum Device {
    /// An image, raw unless `mode` says otherwise, whose disk honours flushes. Linux mounts the one that `is_root`.
    Disk {
        image: PathBuf,
        mode: DiskMode,
        is_root: bool,
    },
    Pmem {
        image: PathBuf,
        read_only: bool,
    },
    /// virtio-fs with Turnstile's own server, by the value of `--share`.
    Share(String),
    /// virtio-fs with the server that listens at `socket`.
    Fs {
        socket: String,
        dax: bool,
    },
    /// A tap with one pair of queues. Turnstile's PID 1 gives the guest `ip`, with its prefix.
    Net {
        tap: String,
        mac: [u8; 6],
        ip: Option<String>,
    },
    /// vsock, by the socket at the host's end.
    Vsock(&'static str),
    /// An empty balloon with free page reporting.
    Balloon,
    /// A PCI function that is bound to vfio-pci.
    Vfio {
        address: String,
        ip: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskMode {
    /// Through the host's page cache.
    #[default]
    Cached,
    ReadOnly,
    /// Past the host's page cache.
    Direct,
    /// Cached, with a limit on writes a second.
    WriteIops(u32),
    /// Cached, and the image is qcow2.
    Qcow2,
    /// Cached, under the qcow2 file of this name, whose backing file the image is.
    Overlay(&'static str),
}

impl Device {
    /// A disk that is not the root.
    pub fn disk(image: impl Into<PathBuf>, mode: DiskMode) -> Self {
        Self::Disk { image: image.into(), mode, is_root: false }
    }
}

pub(super) const GUEST_CID: u32 = 3;

pub(super) fn mac_text(mac: &[u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
