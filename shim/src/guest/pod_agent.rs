//! Carries out the orders that need no streams.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::{major, minor};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::signals::{kill, kill_cgroup};
use super::{Files, MODPROBE, PodRequest, cgroup, disk_root, mounts, runtime};
use crate::rpc;

pub fn serve(orders: &File) -> Result<()> {
    loop {
        let mut files = Files::new();
        let outcome = obey(rpc::receive(orders)?, &mut files);
        rpc::answer(io::stderr(), outcome.map(|()| files))?;
    }
}

fn obey(order: PodRequest, files: &mut Files) -> Result<()> {
    match order {
        PodRequest::Mount { path, restrictions } => mounts::mount(&path, &restrictions),
        PodRequest::Unmount(path) => Ok(mounts::unmount_all(&path)?),
        PodRequest::MountDisk { container, node, restrictions } => {
            // The runtime makes it read-only if need be, once it has made its mount points.
            let flags = restrictions.flags() - MountFlags::RDONLY;
            fs::create_dir_all(disk_root(&container))?;
            mount(node, disk_root(&container), "ext4", flags, c"noinit_itable").context(
                "cannot mount the container's disk, which takes a kernel with ext4 built in",
            )
        }
        PodRequest::UnmountDisk(container) => {
            unmount(disk_root(&container), UnmountFlags::empty())?;
            Ok(fs::remove_dir(disk_root(&container))?)
        }
        PodRequest::ReadNumbers(nodes) => nodes.iter().try_for_each(|node| {
            let device = fs::metadata(node)?.rdev();
            files
                .insert(node.display().to_string(), format!("{}:{}", major(device), minor(device)));
            Ok(())
        }),
        PodRequest::SetUpNetwork(plan) => plan.apply().context("cannot set up the pod's network"),
        PodRequest::LoadLegacyIptables => {
            run(Command::new(MODPROBE).args(["--all", "ip_tables", "ip6_tables"]), &[])
        }
        PodRequest::SetSysctls(settings) => settings.iter().try_for_each(|(key, value)| {
            fs::write(format!("/proc/sys/{}", key.replace('.', "/")), value)
                .with_context(|| format!("linux.sysctl: cannot set {key}"))
        }),
        PodRequest::Start(container) => run(runtime("start").arg(container), &[]),
        PodRequest::Signal { pid, signal } => Ok(kill(pid, signal)?),
        PodRequest::SignalAll { container, signal } => kill_cgroup(&cgroup(&container), signal),
        PodRequest::Pause(container) => run(runtime("pause").arg(container), &[]),
        PodRequest::Resume(container) => run(runtime("resume").arg(container), &[]),
        PodRequest::Update { container, resources } => {
            let mut update = runtime("update");
            run(
                update.args(["--resources", "/dev/stdin", &container]),
                resources.to_string().as_bytes(),
            )
        }
        PodRequest::ReadCgroup { container, files: names } => {
            let read = |name: String| {
                Some((fs::read_to_string(cgroup(&container).join(&name)).ok()?, name))
            };
            files.extend(names.into_iter().filter_map(read).map(|(text, name)| (name, text)));
            Ok(())
        }
        PodRequest::Delete(container) => run(runtime("delete").args(["--force", &container]), &[]),
    }
}

fn run(command: &mut Command, input: &[u8]) -> Result<()> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    // If it does not read, its status says why.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
    Ok(())
}
