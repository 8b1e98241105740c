//! The stacks that are VMs. Turnstile's differ by their flags alone. The peers have their defaults,
//! boot Turnstile's initramfs, and find the script on a disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use turnstile_harness::vmm::{Device, DiskMode, Machine, QemuMode, Vmm};
use turnstile_vmm::{Disk, Net, Vm, VmBuilder};

use super::task::{DATA, Task};
use crate::functions::{self, Functions};
use crate::network::PREFIX;
use crate::results::Skip;
use crate::stack::Stack;
use crate::work_dir::WorkDir;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

/// Turnstile's own counters stay out of the way, since the probes count for every stack alike.
pub const UNCOUNTED: [&str; 4] = ["--emulate", "never", "--counters", "basic"];

/// The file I/O paper's VMs had MMIO and small pages.
const UNTUNED: &[&str] = &["--transport", "mmio", "--huge-pages", "off"];

/// The drive gets a copy of the image, of which the guest then forgets all.
const FILL_DRIVE: &str = "drive=$(echo /dev/nvme*n1) && test -b $drive && \
                          dd if=/dev/vdb of=$drive bs=1M iflag=direct oflag=direct && mount $drive";

pub fn vmm(stack: &Stack) -> Vmm {
    match stack {
        Stack::Firecracker => Vmm::Firecracker { io_uring: false, pci: false },
        Stack::CloudHypervisor => Vmm::CLOUD_HYPERVISOR,
        Stack::Qemu => Vmm::Qemu(QemuMode::Stock),
        Stack::FirecrackerLike | Stack::KataLike => {
            Vmm::Turnstile { flags: UNTUNED, disk_fields: ",poll=off,engine=threads" }
        }
        Stack::BlkSmallPages => Vmm::turnstile(&["--huge-pages", "off"]),
        _ => Vmm::TURNSTILE,
    }
}

pub fn command(
    stack: &Stack,
    program: &Path,
    work_dir: &WorkDir<'_>,
    task: &Task<'_>,
    script: &str,
) -> Result<Command> {
    let root =
        Device::Disk { image: work_dir.root.image(), mode: DiskMode::ReadOnly, is_root: true };
    let mut machine = Machine {
        kernel: work_dir.kernel.clone(),
        cpus: task.cpus,
        memory_mib: task.memory_mib,
        devices: vec![root],
        ..Machine::default()
    };
    if *stack == Stack::Vfio {
        machine.devices.extend(passed_through(&work_dir.functions, task)?);
    }
    if let Some(mode) = task.data {
        machine.devices.push(storage(stack, work_dir, mode)?);
    }
    if let Some(link) = task.link
        && *stack != Stack::Vfio
    {
        let ip = Some(format!("{}/{PREFIX}", link.sandbox_address));
        machine.devices.push(Device::Net { tap: link.port(), mac: MAC, ip });
    }
    if stack.is_peer() {
        add_script_and_initrd(&mut machine, stack, work_dir, task, script)?;
    }
    let mut command = vmm(stack).command(program, work_dir.dir(), &machine)?;
    if stack.is_turnstile() {
        if work_dir.settings.no_sandbox {
            command.arg("--no-sandbox");
        }
        command.args(UNCOUNTED).args(task.flags).args(["--", "sh", "-c", script]);
    }
    Ok(command)
}

/// What mounts the data's image in a VM that has it, but for the mount point.
pub fn mount_command(stack: &Stack) -> Option<&'static str> {
    match stack {
        Stack::Pmem => Some("mount -o dax /dev/pmem0"),
        Stack::Vfio => Some(FILL_DRIVE),
        Stack::KataLike | Stack::Fs | Stack::FsDax => None,
        _ if stack.is_vm() => Some("mount /dev/vdb"),
        _ => None,
    }
}

fn storage(stack: &Stack, work_dir: &WorkDir<'_>, mode: DiskMode) -> Result<Device> {
    let image = work_dir.image();
    let share = format!("data={},at={DATA}", work_dir.data().display());
    let window_mib = (image.metadata()?.len() >> 20).next_power_of_two();
    Ok(match stack {
        Stack::KataLike => Device::Share(format!("{share},dax=lazy,window={window_mib}M,poll=off")),
        Stack::Fs => Device::Share(share),
        Stack::FsDax => Device::Share(format!("{share},dax,window={window_mib}M")),
        Stack::Pmem => Device::Pmem { image, read_only: false },
        _ => Device::disk(image, mode),
    })
}

/// A drive for the task's data, and a NIC for its link. A task with neither gets any one function.
fn passed_through(functions: &Functions, task: &Task<'_>) -> Result<Vec<Device>> {
    let take = |addresses: &[String], kind: &str| {
        let count = addresses.len();
        let too_few =
            || Skip(format!("it takes {kind} as a --device for each VM, and has {count}"));
        addresses.get(usize::from(task.number)).cloned().with_context(too_few)
    };
    let needs_none = task.data.is_none() && task.link.is_none();
    let has_more_nics = functions.nics.len() > functions.drives.len();
    let mut devices = Vec::new();
    if task.data.is_some() || needs_none && !has_more_nics {
        devices.push(Device::Vfio { address: take(&functions.drives, "a drive")?, ip: None });
    }
    if task.link.is_some() || needs_none && has_more_nics {
        let ip =
            functions.guest_address(task.number).map(|it| format!("{it}/{}", functions::PREFIX));
        devices.push(Device::Vfio { address: take(&functions.nics, "a NIC")?, ip });
    }
    Ok(devices)
}

fn add_script_and_initrd(
    machine: &mut Machine,
    peer: &Stack,
    work_dir: &WorkDir<'_>,
    task: &Task<'_>,
    script: &str,
) -> Result<()> {
    let own_file = |kind| work_dir.dir().join(format!("{kind}-{}", task.number));
    // As PID 1, the script has to end the guest. `stty` waits until the console has sent all.
    let end = if *peer == Stack::CloudHypervisor { "poweroff" } else { "reboot" };
    let text =
        format!("export PATH=/bin; mount -t tmpfs tmpfs /tmp; {script}; stty -echo; {end} -f\n");
    let padding = "\n".repeat(text.len().next_multiple_of(4096) - text.len());
    fs::write(own_file("script"), text + &padding)?;
    machine.devices.push(Device::disk(own_file("script"), DiskMode::ReadOnly));
    let disk = if task.data.is_some() { "/dev/vdc" } else { "/dev/vdb" };
    machine.cmdline =
        turnstile_vmm::default_cmdline() + " root=/dev/vda ro init=/bin/sh -- " + disk;

    let initrd = own_file(if task.link.is_some() { "initrd-linked" } else { "initrd" });
    if !initrd.exists() {
        fs::write(&initrd, make_initrd(work_dir, task)?)?;
    }
    machine.initrd = Some(initrd);
    Ok(())
}

fn make_initrd(work_dir: &WorkDir<'_>, task: &Task<'_>) -> Result<Vec<u8>> {
    let root = Disk::new(work_dir.root.image()).read_only(true);
    let vm = Vm::builder().kernel(&work_dir.kernel).rootfs(root);
    let read = |vm: VmBuilder| vm.prepare()?.read_initrd()?.context("the kernel is not Linux");
    let Some(link) = task.link else { return read(vm) };
    let net = Net::tap(link.port()).mac(MAC).address(link.sandbox_address, PREFIX);
    link.own_side.run_inside(|| read(vm.net(net)))
}
