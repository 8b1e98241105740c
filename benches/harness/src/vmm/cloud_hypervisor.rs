//! Cloud Hypervisor.

use std::process::Command;

use anyhow::{Result, bail};

use super::machine::{Device, DiskMode, GUEST_CID, Machine, mac_text};

pub fn configure(command: &mut Command, machine: &Machine, io_uring: bool) -> Result<()> {
    command.arg("--kernel").arg(&machine.kernel).args(["--cmdline", &machine.cmdline]);
    command.args(["--cpus", &format!("boot={}", machine.cpus)]);
    command.args(["--serial", "tty", "--console", "off"]);
    if let Some(initrd) = &machine.initrd {
        command.arg("--initramfs").arg(initrd);
    }
    if let Some(socket) = machine.api_socket {
        command.args(["--api-socket", socket]);
    }
    let mut is_shared = machine.shared_memory;
    let engine = if io_uring { "" } else { ",_disable_io_uring=on,_disable_aio=on" };
    let mut disks = Vec::new();
    for device in &machine.devices {
        let (flag, value) = match device {
            Device::Disk { image, mode, .. } => {
                let fields = match mode {
                    DiskMode::ReadOnly => ",readonly=on",
                    DiskMode::Direct => ",direct=on",
                    _ => "",
                };
                // Writes to sector 0 are refused if the image's type had to be guessed.
                disks.push(format!("path={},image_type=raw{fields}{engine}", image.display()));
                continue;
            }
            Device::Pmem { image, read_only: true } => {
                ("--pmem", format!("file={},discard_writes=on", image.display()))
            }
            Device::Fs { socket, dax: false } => {
                is_shared = true;
                ("--fs", format!("tag=share,socket={socket}"))
            }
            Device::Net { tap, mac, .. } => ("--net", format!("tap={tap},mac={}", mac_text(mac))),
            Device::Vsock(socket) => ("--vsock", format!("cid={GUEST_CID},socket={socket}")),
            Device::Balloon => ("--balloon", "size=0,free_page_reporting=on".into()),
            Device::Vfio { address, .. } => {
                // As on Turnstile, BARs are not mapped for DMA. They may lie beyond the IOMMU.
                command.args(["--platform", "vfio_p2p_dma=off"]);
                ("--device", format!("path=/sys/bus/pci/devices/{address}"))
            }
            _ => bail!("Cloud Hypervisor cannot be given {device:?}"),
        };
        command.args([flag, &value]);
    }
    let sharing = if is_shared { ",shared=on" } else { "" };
    command.args(["--memory", &format!("size={}M{sharing}", machine.memory_mib)]);
    if !disks.is_empty() {
        command.arg("--disk").args(disks);
    }
    Ok(())
}
