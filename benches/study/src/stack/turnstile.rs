//! Turnstile's stacks, which differ by their flags alone.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result};

use super::{DATA, Data, Launcher, Stack, Task};
use crate::network::PREFIX;
use crate::trial::Skip;

/// As the file I/O paper's VMs were: MMIO, and small pages.
const UNTUNED: [&str; 4] = ["--transport", "mmio", "--huge-pages", "off"];

/// The drive gets a copy of the image, of which the guest then forgets all.
const FILL_DRIVE: &str = "drive=$(echo /dev/nvme*n1) && test -b $drive && \
                          dd if=/dev/vdb of=$drive bs=1M iflag=direct oflag=direct && mount $drive";

pub fn command(launcher: &Launcher<'_>, task: &Task<'_>, script: &str) -> Result<Command> {
    let (workshop, mut command) = (launcher.workshop, launcher.command());
    // The probes count for every stack alike.
    command.args(["--emulate", "never", "--counters", "basic", "--kernel"]).arg(&workshop.kernel);
    command.args(["--rootfs", &format!("{},ro", workshop.root.image().display())]);
    command.args(["--memory", &format!("{}M", task.memory_mib), "--cpus", &task.cpus.to_string()]);
    match launcher.stack {
        Stack::FirecrackerLike | Stack::KataLike => _ = command.args(UNTUNED),
        Stack::Vfio => _ = command.args(["--device", &device(launcher, task)?]),
        _ => {}
    }
    if let Some(data) = task.data {
        command.args(storage(launcher, data)?);
    }
    if let Some(link) = task.link {
        command
            .args(["--net", &format!("tap={},ip={}/{PREFIX}", link.port(), link.sandbox_address)]);
    }
    command.args(task.flags).args(["--", "sh", "-c", script]);
    Ok(command)
}

/// What mounts the image in a VM that has it, but for the mount point.
pub fn mount_command(stack: &Stack) -> Option<&'static str> {
    match stack {
        Stack::Pmem => Some("mount -o dax /dev/pmem0"),
        Stack::Vfio => Some(FILL_DRIVE),
        Stack::KataLike | Stack::Fs | Stack::FsDax => None,
        _ => stack.has_sized_guest().then_some("mount /dev/vdb"),
    }
}

fn storage(launcher: &Launcher<'_>, data: Data) -> Result<[String; 2]> {
    let workshop = launcher.workshop;
    let image = workshop.image().display().to_string();
    let disk = format!("{image}{}", if data == Data::Direct { ",direct" } else { "" });
    let share = format!("data={},at={DATA}", workshop.data().display());
    let window_mib = (workshop.image().metadata()?.len() >> 20).next_power_of_two();
    let (flag, value) = match launcher.stack {
        Stack::FirecrackerLike => ("--disk", format!("{disk},poll=off")),
        Stack::KataLike => ("--share", format!("{share},dax=lazy,window={window_mib}M,poll=off")),
        Stack::Fs => ("--share", share),
        Stack::FsDax => ("--share", format!("{share},dax,window={window_mib}M")),
        Stack::Pmem => ("--pmem", image),
        _ => ("--disk", disk),
    };
    Ok([flag.into(), value])
}

fn device(launcher: &Launcher<'_>, task: &Task<'_>) -> Result<String> {
    let (devices, number) = (&launcher.workshop.devices, task.number);
    let lack = || Skip(format!("it takes a --device for each VM, and has {}", devices.len()));
    let address = devices.get(usize::from(number)).with_context(lack)?;
    let own =
        |host: Ipv4Addr| Ipv4Addr::from_bits(host.to_bits().wrapping_add(u32::from(number) + 1));
    let ip = launcher.workshop.settings.device_host.map(|host| format!(",ip={}/16", own(host)));
    // Many guests may share one processor.
    Ok(format!("{address},timeout=10m{}", ip.unwrap_or_default()))
}
