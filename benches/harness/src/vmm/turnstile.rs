//! Turnstile, with no flag that tunes it.

use std::process::Command;

use super::machine::{Device, DiskMode, Machine, mac_text};

pub fn configure(command: &mut Command, machine: &Machine, disk_fields: &str) {
    command.arg("--kernel").arg(&machine.kernel).args(["--cmdline", &machine.cmdline]);
    command.args(["--cpus", &machine.cpus.to_string()]);
    command.args(["--memory", &format!("{}M", machine.memory_mib)]);
    if let Some(initrd) = &machine.initrd {
        command.arg("--initrd").arg(initrd);
    }
    if machine.shared_memory {
        command.arg("--shared-memory");
    }
    let ip_field =
        |ip: &Option<String>| ip.as_ref().map_or(String::new(), |ip| format!(",ip={ip}"));
    for device in &machine.devices {
        let (flag, value) = match device {
            Device::Disk { image, mode, is_root } => {
                let image = match mode {
                    DiskMode::Cached => image.display().to_string(),
                    DiskMode::ReadOnly => format!("{},ro", image.display()),
                    DiskMode::Direct => format!("{},direct", image.display()),
                    DiskMode::WriteIops(iops) => format!("{},write-iops={iops}", image.display()),
                    DiskMode::Qcow2 => format!("{},format=qcow2", image.display()),
                    DiskMode::Overlay(file) => format!("{},overlay={file}", image.display()),
                };
                if *is_root { ("--rootfs", image) } else { ("--disk", image + disk_fields) }
            }
            Device::Pmem { image, read_only } => {
                ("--pmem", format!("{}{}", image.display(), if *read_only { ",ro" } else { "" }))
            }
            Device::Share(value) => ("--share", value.clone()),
            Device::Fs { socket, dax } => {
                ("--fs", format!("share={socket}{}", if *dax { ",dax" } else { "" }))
            }
            Device::Net { tap, mac, ip } => {
                ("--net", format!("tap={tap},mac={}{}", mac_text(mac), ip_field(ip)))
            }
            Device::Vsock(socket) => ("--vsock", socket.to_string()),
            Device::Balloon => {
                command.arg("--balloon");
                continue;
            }
            // The timeout is long because many guests may share one processor.
            Device::Vfio { address, ip } => {
                ("--device", format!("{address},timeout=10m{}", ip_field(ip)))
            }
        };
        command.args([flag, &value]);
    }
}
