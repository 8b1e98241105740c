//! QEMU's q35 machine.

use std::process::Command;

use anyhow::{Result, bail};

use super::machine::{Device, DiskMode, Machine, mac_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QemuMode {
    Stock,
    /// qboot, vhost-net, and the disks on an I/O thread with io_uring.
    Polling,
    /// As `Polling`, but the I/O thread sleeps at once, which is better where no CPU is spare.
    Sleeping,
}

pub fn configure(command: &mut Command, machine: &Machine, mode: QemuMode) -> Result<()> {
    let tuned = mode != QemuMode::Stock;
    command.args(["-machine", "q35,accel=kvm", "-cpu", "host", "-serial", "stdio"]);
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    command.args(["-smp", &machine.cpus.to_string(), "-m", &format!("{}M", machine.memory_mib)]);
    command.arg("-kernel").arg(&machine.kernel).args(["-append", &machine.cmdline]);
    if let Some(initrd) = &machine.initrd {
        command.arg("-initrd").arg(initrd);
    }
    if tuned {
        // qboot is the smallest firmware. SeaBIOS takes seconds on a software hypervisor.
        command.args(["-bios", "qboot.rom"]);
        let polling = if mode == QemuMode::Sleeping { ",poll-max-ns=0" } else { "" };
        command.args(["-object", &format!("iothread,id=io{polling}")]);
        command.args(["-name", "guest,debug-threads=on"]);
    }
    for (index, device) in machine.devices.iter().enumerate() {
        match device {
            Device::Disk { image, mode, .. } => {
                let fields = match mode {
                    DiskMode::Cached | DiskMode::Qcow2 | DiskMode::Overlay(_) => String::new(),
                    DiskMode::ReadOnly => ",readonly=on".into(),
                    DiskMode::Direct => ",cache.direct=on".into(),
                    DiskMode::WriteIops(iops) => format!(",throttling.iops-write={iops}"),
                };
                let drive = match mode {
                    DiskMode::Qcow2 => format!("file={},format=qcow2", image.display()),
                    DiskMode::Overlay(file) => format!("file={file},format=qcow2"),
                    _ => format!("file={},format=raw{fields}", image.display()),
                };
                if tuned {
                    command.args(["-drive", &format!("{drive},if=none,id=d{index},aio=io_uring")]);
                    let disk =
                        format!("virtio-blk-pci,drive=d{index},iothread=io,disable-legacy=on");
                    command.args(["-device", &disk]);
                } else {
                    command.args(["-drive", &format!("{drive},if=virtio")]);
                }
            }
            Device::Net { tap, mac, .. } => {
                let vhost = if tuned { ",vhost=on" } else { "" };
                let backend = format!("tap,id=net,ifname={tap},script=no,downscript=no{vhost}");
                command.args(["-netdev", &backend]);
                let nic = format!("virtio-net-pci,netdev=net,mac={},romfile=", mac_text(mac));
                command.args(["-device", &nic]);
            }
            _ => bail!("QEMU cannot be given {device:?}"),
        }
    }
    Ok(())
}
