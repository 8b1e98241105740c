//! Serves the requests that need no streams.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::{major, minor};
use turnstile_init::signals::kill;

use super::protocol::{CgroupFiles, PodRequest};
use super::{
    MODPROBE, cgroup, disk_root, memory_volume, mounts, processes, projection, runtime, signals,
};
use crate::rpc;

pub fn serve(requests: &File) -> Result<()> {
    // Linux refuses an allocation that is larger than its memory, which in a VM is little more than
    // the container's limit. On the host it would succeed, and the limit would hold for its use.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    loop {
        serve_request(rpc::receive(requests)?)?;
    }
}

/// Fails only if the reply cannot be sent.
fn serve_request(request: PodRequest) -> io::Result<()> {
    let outcome = match request {
        PodRequest::Mount { path, restrictions } => mounts::mount(&path, &restrictions),
        PodRequest::Unmount(path) => mounts::unmount_all(&path),
        PodRequest::MountMemory { volume, target } => memory_volume::mount(&volume, &target),
        PodRequest::Project { source, version, target } => {
            projection::update(&source, &version, &target).map_err(Into::into)
        }
        PodRequest::RemoveProjection(target) => fs::remove_dir_all(target).map_err(Into::into),
        PodRequest::SetOnlineCpus(count) => set_online_cpus(count),
        PodRequest::ListProcesses(container) => {
            return rpc::reply(io::stderr(), io::Result::Ok(processes::list(&cgroup(&container))));
        }
        PodRequest::MountDisk { container, node, restrictions } => {
            mounts::mount_disk(&node, &disk_root(&container), restrictions)
        }
        PodRequest::UnmountDisk(container) => mounts::unmount_disk(&disk_root(&container)),
        PodRequest::ReadDeviceNumbers(node) => {
            let numbers = fs::metadata(node).map(|node| (major(node.rdev()), minor(node.rdev())));
            return rpc::reply(io::stderr(), numbers);
        }
        PodRequest::SetUpNetwork(plan) => plan.apply().context("cannot set up the pod's network"),
        PodRequest::LoadLegacyIptables => {
            run(Command::new(MODPROBE).args(["--all", "ip_tables", "ip6_tables"]), "")
        }
        PodRequest::SetSysctls(settings) => set_sysctls(&settings),
        PodRequest::Start(container) => run(runtime("start", 0).arg(container), ""),
        PodRequest::Signal { pid, signal } => kill(pid, signal).map_err(Into::into),
        PodRequest::SignalAll { container, signal } => {
            signals::kill_cgroup(&cgroup(&container), signal)
        }
        PodRequest::Pause(container) => run(runtime("pause", 0).arg(container), ""),
        PodRequest::Resume(container) => run(runtime("resume", 0).arg(container), ""),
        PodRequest::Update { container, resources } => {
            run(runtime("update", 0).args(["--resources", "/dev/stdin", &container]), &resources)
        }
        PodRequest::ReadCgroup { container, files } => {
            return rpc::reply(io::stderr(), io::Result::Ok(read_cgroup(&container, files)));
        }
        PodRequest::Delete(container) => {
            run(runtime("delete", 0).args(["--force", &container]), "")
        }
    };
    rpc::reply(io::stderr(), outcome)
}

fn set_sysctls(settings: &BTreeMap<String, String>) -> Result<()> {
    for (key, value) in settings {
        fs::write(format!("/proc/sys/{}", key.replace('.', "/")), value)
            .with_context(|| format!("linux.sysctl: cannot set {key}"))?;
    }
    Ok(())
}

fn set_online_cpus(count: u32) -> Result<()> {
    for index in 1.. {
        let switch = format!("/sys/devices/system/cpu/cpu{index}/online");
        if index >= count && !fs::exists(&switch)? {
            break;
        }
        fs::write(switch, if index < count { "1" } else { "0" })
            .with_context(|| format!("the guest cannot start or stop CPU {index}"))?;
    }
    Ok(())
}

fn read_cgroup(container: &str, names: Vec<String>) -> CgroupFiles {
    let mut files = CgroupFiles::new();
    for name in names {
        if let Ok(text) = fs::read_to_string(cgroup(container).join(&name)) {
            files.insert(name, text);
        }
    }
    files
}

fn run(command: &mut Command, input: &str) -> Result<()> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the program does not read, its status says why.
        let _ = stdin.write_all(input.as_bytes());
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
    Ok(())
}
