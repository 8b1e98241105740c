//! Turnstile, with no flag that tunes it.

use std::process::Command;

use turnstile_bare::step::Link;

use super::{Device, DiskMode, Machine, VSOCK_SOCKET, net_fields};

pub fn configure(command: &mut Command, machine: &Machine<'_>, flags: &[&str], engine: &str) {
    let window = |dax| if dax { ",dax" } else { "" };
    let (flag, device) = match machine.device {
        Device::Disk { image, mode } => ("--disk", format!("{image}{}{engine}", field(mode))),
        Device::Root { image } => ("--rootfs", image.into()),
        Device::Share { directory, dax: true, lazy_dax: true } => {
            ("--share", format!("share={directory},dax=lazy"))
        }
        Device::Share { directory, dax, .. } => {
            ("--share", format!("share={directory}{}", window(dax)))
        }
        Device::Socket { socket, dax } => ("--fs", format!("share={socket}{}", window(dax))),
        Device::Stream { over: Link::Net } => ("--net", net_fields()),
        Device::Stream { over: Link::Vsock } => ("--vsock", VSOCK_SOCKET.into()),
    };
    if let Some(initrd) = machine.initrd.filter(|_| !matches!(machine.device, Device::Root { .. }))
    {
        command.args(["--initrd", initrd]);
    }
    command
        .args(["--kernel", machine.kernel, "--cmdline", &machine.command_line])
        .args(["--cpus", "1", "--memory", &format!("{}M", machine.memory_mib), flag, &device])
        .args(flags);
}

fn field(mode: DiskMode) -> String {
    match mode {
        DiskMode::Plain => String::new(),
        DiskMode::ReadOnly => ",ro".into(),
        DiskMode::Direct => ",direct".into(),
        DiskMode::WriteIops(iops) => format!(",write-iops={iops}"),
    }
}
