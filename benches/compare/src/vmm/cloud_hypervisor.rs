//! Cloud Hypervisor, which chooses io_uring by itself.

use std::io;
use std::process::Command;

use turnstile_bare::step::Link;

use super::{Device, DiskMode, GUEST_CID, Machine, VSOCK_SOCKET, net_fields, unsupported};

pub fn configure(command: &mut Command, machine: &Machine<'_>) -> io::Result<()> {
    // It refuses writes to sector 0 of an image whose type it had to guess.
    let disk = |image, more| ("--disk", format!("path={image},image_type=raw{more}"), "");
    let (flag, device, sharing) = match machine.device {
        Device::Disk { image, mode: DiskMode::ReadOnly } => disk(image, ",readonly=on"),
        Device::Disk { image, mode: DiskMode::Direct } => disk(image, ",direct=on"),
        Device::Disk { image, .. } | Device::Root { image } => disk(image, ""),
        Device::Socket { socket, dax: false } => {
            ("--fs", format!("tag=share,socket={socket}"), ",shared=on")
        }
        Device::Stream { over: Link::Net } => ("--net", net_fields(), ""),
        Device::Stream { over: Link::Vsock } => {
            ("--vsock", format!("cid={GUEST_CID},socket={VSOCK_SOCKET}"), "")
        }
        Device::Socket { .. } | Device::Share { .. } => return Err(unsupported()),
    };
    command
        .args(["--kernel", machine.kernel, "--cmdline", &machine.command_line])
        .args(["--cpus", "boot=1", "--memory", &format!("size={}M{sharing}", machine.memory_mib)])
        .args(["--serial", "tty", "--console", "off", flag, &device]);
    if let Some(initrd) = machine.initrd {
        command.args(["--initramfs", initrd]);
    }
    Ok(())
}
