//! Asks each VMM for the same machine: one vCPU, a serial console on standard output, and one of a
//! raw disk that goes through the host's page cache and honours flushes, a share, a tap and vsock.

mod cloud_hypervisor;
mod firecracker;
mod qemu;
mod turnstile;

use std::io;
use std::path::Path;
use std::process::Command;

use turnstile_bare::step::Link;
use turnstile_bare::stream::GUEST_MAC;
use turnstile_bare::tap::{TAP, mac};

pub use qemu::FREE_PCI_ADDRESS;

pub const MEMORY_MIB: u64 = 256;

/// The host's end of a vsock device.
pub const VSOCK_SOCKET: &str = "vsock";
const GUEST_CID: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub enum Vmm {
    /// With these flags beyond the machine's.
    Turnstile(&'static [&'static str]),
    /// With `engine=mmap`.
    TurnstileMapped,
    Firecracker(Engine, Transport),
    CloudHypervisor,
    Qemu,
    /// No VMM, but what one stands in for when it runs a command.
    Runc,
    Gvisor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Mmio,
    Pci,
}

/// Firecracker's block engines: plain system calls, and io_uring.
#[derive(Clone, Copy, Debug)]
pub enum Engine {
    Sync,
    Async,
}

/// What differs between trials. Files are named within `directory`, so that no VMM's way of
/// escaping commas matters.
pub struct Machine<'a> {
    pub directory: &'a Path,
    pub kernel: &'a str,
    pub initrd: Option<&'a str>,
    pub device: Device<'a>,
    pub command_line: String,
    pub memory_mib: u64,
}

#[derive(Clone, Copy)]
pub enum Device<'a> {
    Disk {
        image: &'a str,
        mode: DiskMode,
    },
    /// A disk that Linux mounts as its root. Turnstile then brings its own initrd.
    Root {
        image: &'a str,
    },
    /// virtio-fs, with a server of the VMM's own.
    Share {
        directory: &'a str,
        dax: bool,
        lazy_dax: bool,
    },
    /// virtio-fs, with the server that listens there.
    Socket {
        socket: &'a str,
        dax: bool,
    },
    /// The tap of [`turnstile_bare::tap`] with one pair of queues, or [`VSOCK_SOCKET`].
    Stream {
        over: Link,
    },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum DiskMode {
    #[default]
    Plain,
    /// So that many VMs may have it.
    ReadOnly,
    /// Past the host's page cache.
    Direct,
    /// With a limit that spares reads.
    WriteIops(u32),
}

/// The fields of `--net`, on which Turnstile and Cloud Hypervisor agree.
fn net_fields() -> String {
    format!("tap={TAP},mac={}", mac(GUEST_MAC))
}

fn unsupported() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "this VMM has no such device")
}

impl Vmm {
    pub fn offers(self, mode: DiskMode) -> bool {
        match mode {
            DiskMode::Plain | DiskMode::ReadOnly => true,
            DiskMode::Direct => !matches!(self, Self::Firecracker(..) | Self::TurnstileMapped),
            DiskMode::WriteIops(_) => {
                !matches!(self, Self::Firecracker(..) | Self::CloudHypervisor)
            }
        }
    }

    pub fn command(self, program: &Path, machine: &Machine<'_>) -> io::Result<Command> {
        let mut command = Command::new(program);
        command.current_dir(machine.directory);
        match self {
            Self::Turnstile(flags) => turnstile::configure(&mut command, machine, flags, ""),
            Self::TurnstileMapped => {
                turnstile::configure(&mut command, machine, &[], ",engine=mmap")
            }
            Self::Firecracker(engine, transport) => {
                firecracker::configure(&mut command, machine, engine, transport)?;
            }
            Self::CloudHypervisor => cloud_hypervisor::configure(&mut command, machine)?,
            Self::Qemu => qemu::configure(&mut command, machine)?,
            Self::Runc | Self::Gvisor => return Err(unsupported()),
        }
        Ok(command)
    }
}
