//! Other VMMs, with their defaults. They boot Turnstile's initramfs, and find the script on a disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;
use turnstile_vmm::{Disk, Net, Vm};

use super::{Data, Launcher, Stack, Task};
use crate::network::PREFIX;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

struct Guest<'a> {
    task: &'a Task<'a>,
    kernel: &'a Path,
    initrd: PathBuf,
    cmdline: String,
    /// Each with how it is written, if it is.
    disks: Vec<(String, Option<Data>)>,
    /// With the guest's MAC address.
    tap: Option<(String, String)>,
}

pub fn command(launcher: &Launcher<'_>, task: &Task<'_>, script: &str) -> Result<Command> {
    let (workshop, mut command) = (launcher.workshop, launcher.command());
    let own_file = |kind: &str| workshop.dir().join(format!("{kind}-{}", task.number));
    fs::write(own_file("script"), as_disk(&launcher.stack, script))?;
    let data = task.data.map(|data| (workshop.image(), Some(data)));
    let disks = [Some((workshop.root.image(), None)), data, Some((own_file("script"), None))];
    let script_disk = if task.data.is_some() { "/dev/vdc" } else { "/dev/vdb" };
    let mac = MAC.map(|byte| format!("{byte:02x}")).join(":");
    let guest = Guest {
        task,
        kernel: &workshop.kernel,
        initrd: own_file(if task.link.is_some() { "initrd-linked" } else { "initrd" }),
        cmdline: turnstile_vmm::usual_cmdline()
            + " root=/dev/vda ro init=/bin/sh -- "
            + script_disk,
        disks: disks
            .into_iter()
            .flatten()
            .map(|(it, data)| (it.display().to_string(), data))
            .collect(),
        tap: task.link.map(|link| (link.port(), mac)),
    };
    if !guest.initrd.exists() {
        fs::write(&guest.initrd, make_initrd(launcher, task)?)?;
    }
    match launcher.stack {
        Stack::Firecracker => {
            fs::write(own_file("firecracker"), guest.for_firecracker().to_string())?;
            command
                .args(["--no-api", "--level", "Error", "--config-file"])
                .arg(own_file("firecracker"));
        }
        Stack::CloudHypervisor => guest.for_cloud_hypervisor(&mut command),
        _ => guest.for_qemu(&mut command),
    }
    Ok(command)
}

/// As PID 1, the script has to end the guest. `stty` waits until the console has sent all.
fn as_disk(stack: &Stack, script: &str) -> String {
    let end = if *stack == Stack::CloudHypervisor { "poweroff" } else { "reboot" };
    let text =
        format!("export PATH=/bin; mount -t tmpfs tmpfs /tmp; {script}; stty -echo; {end} -f\n");
    let padding = text.len().next_multiple_of(4096) - text.len();
    text + &"\n".repeat(padding)
}

fn make_initrd(launcher: &Launcher<'_>, task: &Task<'_>) -> Result<Vec<u8>> {
    let root = Disk::new(launcher.workshop.root.image()).read_only(true);
    let vm = Vm::builder().kernel(&launcher.workshop.kernel).rootfs(root);
    let read = |vm: turnstile_vmm::VmBuilder| {
        vm.prepare()?.read_initrd()?.context("the kernel is not Linux")
    };
    let Some(link) = task.link else { return read(vm) };
    let net = Net::tap(link.port()).mac(MAC).address(link.sandbox_address, PREFIX);
    link.own_side().visit(|| read(vm.net(net)))
}

impl Guest<'_> {
    fn for_firecracker(&self) -> serde_json::Value {
        let drives = self.disks.iter().enumerate().map(|(index, (path, data))| {
            // Its default ignores flushes, as no other's does.
            json!({
                "drive_id": format!("disk{index}"), "path_on_host": path, "is_root_device": index == 0,
                "is_read_only": data.is_none(), "cache_type": "Writeback",
            })
        });
        let nets = self.tap.iter().map(
            |(tap, mac)| json!({ "iface_id": "net0", "host_dev_name": tap, "guest_mac": mac }),
        );
        json!({
            "boot-source": { "kernel_image_path": self.kernel, "initrd_path": self.initrd, "boot_args": self.cmdline },
            "machine-config": { "vcpu_count": self.task.cpus, "mem_size_mib": self.task.memory_mib },
            "drives": drives.collect::<Vec<_>>(),
            "network-interfaces": nets.collect::<Vec<_>>(),
        })
    }

    fn for_cloud_hypervisor(&self, command: &mut Command) {
        command.arg("--kernel").arg(self.kernel).arg("--initramfs").arg(&self.initrd);
        command.args(["--cmdline", &self.cmdline, "--serial", "tty", "--console", "off"]);
        command.args(["--cpus", &format!("boot={}", self.task.cpus)]);
        command.args(["--memory", &format!("size={}M", self.task.memory_mib), "--disk"]);
        for (path, data) in &self.disks {
            command.arg(format!("path={path},image_type=raw{}", disk_options(*data, "direct=on")));
        }
        if let Some((tap, mac)) = &self.tap {
            command.args(["--net", &format!("tap={tap},mac={mac}")]);
        }
    }

    fn for_qemu(&self, command: &mut Command) {
        command.args([
            "-machine",
            "q35,accel=kvm",
            "-cpu",
            "host",
            "-smp",
            &self.task.cpus.to_string(),
        ]);
        command.args(["-m", &format!("{}M", self.task.memory_mib), "-serial", "stdio"]);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        command.arg("-kernel").arg(self.kernel).arg("-initrd").arg(&self.initrd);
        command.args(["-append", &self.cmdline]);
        for (path, data) in &self.disks {
            let options = disk_options(*data, "cache=none");
            command.args(["-drive", &format!("if=virtio,format=raw,file={path}{options}")]);
        }
        if let Some((tap, mac)) = &self.tap {
            command.args(["-netdev", &format!("tap,id=net,ifname={tap},script=no,downscript=no")]);
            command.args(["-device", &format!("virtio-net-pci,netdev=net,mac={mac},romfile=")]);
        }
    }
}

fn disk_options(data: Option<Data>, direct: &str) -> String {
    match data {
        None => ",readonly=on".into(),
        Some(Data::Cached) => String::new(),
        Some(Data::Direct) => format!(",{direct}"),
    }
}
