//! QEMU, with the disk on an I/O thread and io_uring.

use std::io;
use std::process::Command;

use super::{Device, DiskMode, Machine, unsupported};

/// Within q35's window for PCI memory. The guest puts the disk's BAR here, as qboot assigns none.
pub const FREE_PCI_ADDRESS: u32 = 0xc000_0000;

pub fn configure(command: &mut Command, machine: &Machine<'_>) -> io::Result<()> {
    let Device::Disk { image, mode } = machine.device else { return Err(unsupported()) };
    let more = match mode {
        DiskMode::Plain => String::new(),
        DiskMode::ReadOnly => ",readonly=on".into(),
        DiskMode::Direct => ",cache.direct=on".into(),
        DiskMode::WriteIops(iops) => format!(",throttling.iops-write={iops}"),
    };
    let drive = format!("if=none,id=disk,file={image},format=raw,aio=io_uring{more}");
    command.args(machine.initrd.iter().flat_map(|initrd| ["-initrd", initrd]));
    command
        // qboot is its smallest firmware. SeaBIOS takes seconds on a software hypervisor.
        .args(["-machine", "q35,accel=kvm", "-bios", "qboot.rom", "-cpu", "host"])
        .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
        .args(["-name", "guest,debug-threads=on", "-serial", "stdio"])
        .args(["-smp", "1", "-m", &format!("{}M", machine.memory_mib)])
        .args(["-kernel", machine.kernel, "-append", &machine.command_line])
        .args(["-object", "iothread,id=io", "-drive", &drive])
        .args(["-device", "virtio-blk-pci,drive=disk,iothread=io,disable-legacy=on"]);
    Ok(())
}
