//! runc on overlayfs, gVisor on a directory of the host's, and any runtime of containerd's.

use std::ffi::CString;
use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::{Value, json};

use super::{DATA, Launcher, Sandbox, Stack, Task};
use crate::program::output_of;
use crate::session::Interrupted;

/// The best first. The paper's is `kvm`.
const PLATFORMS: [&str; 3] = ["kvm", "systrap", "ptrace"];
/// One that does not work may hang.
const PLATFORM_PATIENCE: Duration = Duration::from_secs(30);

pub fn choose_platform<'a>(mut gvisor: Launcher<'a>, stop: BorrowedFd<'_>) -> Result<Launcher<'a>> {
    let mut failure = anyhow!("it has no platform");
    for platform in PLATFORMS {
        gvisor.flags = vec![format!("--platform={platform}")];
        let sandbox = gvisor.prepare(&Task::new("true"))?.start(PLATFORM_PATIENCE, stop);
        match sandbox.and_then(Sandbox::finish) {
            Ok(_) => {
                return Ok(Launcher {
                    version: format!("{}, on {platform}", gvisor.version),
                    ..gvisor
                });
            }
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => failure = error.context("none of its platforms works"),
        }
    }
    Err(failure)
}

/// With the configuration that the runtime's own `spec` writes.
pub fn runtime(launcher: &Launcher<'_>, task: &Task<'_>, script: &str) -> Result<Command> {
    let (workshop, mut command) = (launcher.workshop, launcher.command());
    let bundle = workshop.dir().join(format!("{}-{}", launcher.stack, task.number));
    let [file, usual] = ["config.json", "usual.json"].map(|name| bundle.join(name));
    if !usual.exists() {
        // A study that was killed may have left one.
        clean_up(launcher, task).iter_mut().for_each(|it| drop(output_of(it)));
        fs::create_dir_all(&bundle)?;
        output_of(launcher.command().arg("spec").current_dir(&bundle))?;
        fs::rename(&file, &usual)?;
    }
    let mut config: Value = serde_json::from_slice(&fs::read(&usual)?)?;
    config["process"]["args"] = json!(["sh", "-c", script]);
    config["process"]["terminal"] = json!(false);
    config["root"] = json!({ "path": "rootfs", "readonly": false });
    if launcher.stack == Stack::Gvisor && task.data.is_some() {
        // It would keep what is written to its root in its own memory.
        let mount = json!({ "type": "bind", "source": workshop.data(), "destination": DATA, "options": ["rbind", "rw"] });
        replace(&mut config["mounts"], "destination", mount);
    }
    match task.link.and_then(|it| it.sandbox_side.as_ref()) {
        Some(side) => {
            let namespace = json!({ "type": "network", "path": side.path() });
            replace(&mut config["linux"]["namespaces"], "type", namespace);
        }
        None if launcher.stack == Stack::Gvisor => _ = command.arg("--network=none"),
        None => {}
    }
    fs::write(file, config.to_string())?;
    let upper = if task.data.is_some() { workshop.upper_layer() } else { bundle.join("upper") };
    mount_overlay(&mut command, &workshop.root.tree(), &upper, &bundle)?;
    command.arg("run").arg("--bundle").arg(bundle).arg(name(launcher, task));
    Ok(command)
}

/// The data is a volume, since the snapshotter would copy it up.
pub fn containerd(
    launcher: &Launcher<'_>,
    task: &Task<'_>,
    runtime: &str,
    script: &str,
) -> Command {
    clean_up(launcher, task).iter_mut().for_each(|it| drop(output_of(it)));
    let (workshop, mut command) = (launcher.workshop, launcher.command());
    command.args(["run", "--rm", "--read-only", "--env", "PATH=/bin", "--runtime", runtime]);
    command.args(["--mount", "type=tmpfs,src=tmpfs,dst=/tmp"]);
    if task.data.is_some() {
        let data = workshop.data();
        command.args([
            "--mount",
            &format!("type=bind,src={},dst={DATA},options=rbind:rw", data.display()),
        ]);
    }
    if let Some(side) = task.link.and_then(|it| it.sandbox_side.as_ref()) {
        command.args(["--with-ns", &format!("network:{}", side.path())]);
    }
    command.arg("--rootfs").arg(workshop.root.tree());
    command.arg(name(launcher, task)).args(["/bin/sh", "-c", script]);
    command
}

/// What removes a container whose client was killed.
pub fn clean_up(launcher: &Launcher<'_>, task: &Task<'_>) -> Vec<Command> {
    let steps: &[&[&str]] = match launcher.stack {
        Stack::Runc | Stack::Gvisor => &[&["delete", "--force"]],
        Stack::Containerd(_) => &[&["task", "delete", "--force"], &["container", "delete"]],
        _ => &[],
    };
    let command = |words: &&[&str]| {
        let mut command = launcher.command();
        command.args(*words).arg(name(launcher, task));
        command
    };
    steps.iter().map(command).collect()
}

/// runsc takes the start of a name for the whole, so none may start with another.
fn name(launcher: &Launcher<'_>, task: &Task<'_>) -> String {
    let dir = launcher.workshop.dir().file_name().unwrap_or_default();
    format!("{}-{:03}", dir.display(), task.number)
}

/// Puts `item` in `list`, in place of any with the same `key`.
fn replace(list: &mut Value, key: &str, item: Value) {
    if let Some(list) = list.as_array_mut() {
        list.retain(|it| it[key] != item[key]);
        list.push(item);
    }
}

/// As the bundle's root, in a namespace that ends with `command`.
fn mount_overlay(command: &mut Command, lower: &Path, upper: &Path, bundle: &Path) -> Result<()> {
    let [root, work] = ["rootfs", "work"].map(|name| bundle.join(name));
    [upper, &root, &work].into_iter().try_for_each(fs::create_dir_all)?;
    let [lower, upper, work] = [lower, upper, &work].map(Path::display);
    let layers = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work}"))?;
    let root = CString::new(root.display().to_string())?;
    let enter = move || {
        // SAFETY: the table of descriptors is not what is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        Ok(mount(c"overlay", &*root, c"overlay", MountFlags::empty(), &*layers)?)
    };
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(enter) };
    Ok(())
}
