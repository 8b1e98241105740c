//! The command lines of Turnstile and its peers, for one description of a machine.

mod cloud_hypervisor;
mod firecracker;
mod machine;
mod qemu;
mod turnstile;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
pub use machine::{Device, DiskMode, Machine};
pub use qemu::QemuMode;

/// A VMM in one of its modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vmm {
    /// `flags` follow the machine's, and `disk_fields` each `--disk`.
    Turnstile {
        flags: &'static [&'static str],
        disk_fields: &'static str,
    },
    Firecracker {
        io_uring: bool,
        pci: bool,
    },
    /// Without io_uring, a disk's thread makes plain system calls.
    CloudHypervisor {
        io_uring: bool,
    },
    Qemu(QemuMode),
}

impl Vmm {
    pub const TURNSTILE: Self = Self::turnstile(&[]);
    pub const CLOUD_HYPERVISOR: Self = Self::CloudHypervisor { io_uring: true };

    pub const fn turnstile(flags: &'static [&'static str]) -> Self {
        Self::Turnstile { flags, disk_fields: "" }
    }

    /// The default name of the VMM's program.
    pub fn program(self) -> &'static str {
        match self {
            Self::Turnstile { .. } => "turnstile",
            Self::Firecracker { .. } => "firecracker",
            Self::CloudHypervisor { .. } => "cloud-hypervisor",
            Self::Qemu(_) => "qemu-system-x86_64",
        }
    }

    /// A VMM that does not offer `mode` serves such a disk as [`DiskMode::Cached`].
    pub fn offers(self, mode: DiskMode) -> bool {
        match (self, mode) {
            (Self::Firecracker { .. }, DiskMode::Direct | DiskMode::WriteIops(_)) => false,
            (Self::CloudHypervisor { .. }, DiskMode::WriteIops(_)) => false,
            (
                Self::Firecracker { .. } | Self::CloudHypervisor { .. },
                DiskMode::Qcow2 | DiskMode::Overlay(_),
            ) => false,
            (Self::Turnstile { disk_fields, .. }, DiskMode::Direct) => {
                !disk_fields.contains("mmap")
            }
            _ => true,
        }
    }

    /// Has `program` run `machine` in `dir`, where a configuration file may be left.
    pub fn command(self, program: &Path, dir: &Path, machine: &Machine) -> Result<Command> {
        let mut command = Command::new(program);
        command.current_dir(dir);
        match self {
            Self::Turnstile { flags, disk_fields } => {
                turnstile::configure(&mut command, machine, disk_fields);
                command.args(flags);
            }
            Self::Firecracker { io_uring, pci } => {
                firecracker::configure(&mut command, machine, dir, io_uring, pci)?;
            }
            Self::CloudHypervisor { io_uring } => {
                cloud_hypervisor::configure(&mut command, machine, io_uring)?;
            }
            Self::Qemu(mode) => qemu::configure(&mut command, machine, mode)?,
        }
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine() -> Machine {
        let devices = vec![
            Device::Disk { image: "root".into(), mode: DiskMode::ReadOnly, is_root: true },
            Device::Net { tap: "tap0".into(), mac: [2, 0, 0, 0, 0, 1], ip: None },
            Device::disk("data", DiskMode::Direct),
        ];
        Machine { kernel: "k".into(), cpus: 2, memory_mib: 64, devices, ..Machine::default() }
    }

    fn words(vmm: Vmm, dir: &Path, machine: &Machine) -> Result<String> {
        let command = vmm.command("vmm".as_ref(), dir, machine)?;
        Ok(command.get_args().map(|it| it.to_str().unwrap()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn each_vmm_is_asked_for_the_same_machine() {
        let dir = tempfile::tempdir().unwrap();
        let words = |vmm| words(vmm, dir.path(), &machine()).unwrap();
        assert_eq!(
            words(Vmm::Turnstile { flags: &["--prefault"], disk_fields: ",poll=off" }),
            "--kernel k --cmdline  --cpus 2 --memory 64M --rootfs root,ro \
             --net tap=tap0,mac=02:00:00:00:00:01 --disk data,direct,poll=off --prefault"
        );
        assert!(words(Vmm::CLOUD_HYPERVISOR).contains(
            "--disk path=root,image_type=raw,readonly=on path=data,image_type=raw,direct=on"
        ));
        assert!(words(Vmm::Qemu(QemuMode::Stock)).contains("format=raw,cache.direct=on,if=virtio"));

        let firecracker = words(Vmm::Firecracker { io_uring: true, pci: false });
        let config = std::fs::read(dir.path().join(firecracker.rsplit(' ').next().unwrap()));
        let config: serde_json::Value = serde_json::from_slice(&config.unwrap()).unwrap();
        assert_eq!(config["drives"][0]["is_root_device"], true);
        assert_eq!(config["drives"][1]["io_engine"], "Async");
        assert!(config["boot-source"]["boot_args"].is_null());
    }

    #[test]
    fn a_device_that_a_peer_lacks_is_refused() {
        let machine = Machine { devices: vec![Device::Share("a=b".into())], ..machine() };
        let firecracker = Vmm::Firecracker { io_uring: false, pci: false };
        for vmm in [firecracker, Vmm::CLOUD_HYPERVISOR, Vmm::Qemu(QemuMode::Polling)] {
            assert!(words(vmm, "/".as_ref(), &machine).unwrap_err().to_string().contains("Share"));
        }
    }
}
