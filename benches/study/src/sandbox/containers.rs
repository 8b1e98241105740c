//! runc on overlayfs, gVisor on a directory of the host's, and any runtime of containerd's.

use std::ffi::CString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::{Value, json};
use turnstile_harness::oci;
use turnstile_harness::program::output_of;

use super::task::{DATA, Task};
use crate::stack::Stack;
use crate::work_dir::WorkDir;

/// A container runtime, with the task of one container.
pub struct Runtime<'a> {
    pub stack: &'a Stack,
    pub work_dir: &'a WorkDir<'a>,
    pub program: &'a Path,
    /// gVisor's.
    pub platform: Option<&'a str>,
    pub task: &'a Task<'a>,
}

/// Runs the commands of [`Runtime::removal`] when dropped.
pub struct Removal(pub Vec<Command>);

impl Runtime<'_> {
    pub fn run_bundle(&self, script: &str) -> Result<Command> {
        let Self { stack, work_dir, task, .. } = *self;
        let bundle = work_dir.dir().join(format!("{stack}-{}", task.number));
        if !bundle.exists() {
            // A study that was killed may have left a container.
            drop(Removal(self.removal()));
        }
        let mut config =
            oci::config(self.program, &bundle, "rootfs".as_ref(), &["sh", "-c", script])?;
        config["root"]["readonly"] = json!(false);
        if *stack == Stack::Gvisor && task.data.is_some() {
            // gVisor would keep what is written to its root in its own memory.
            let mount = json!({ "type": "bind", "source": work_dir.data(), "destination": DATA, "options": ["rbind", "rw"] });
            replace(&mut config["mounts"], "destination", mount);
        }
        let mut command = self.command();
        if let Some(side) = task.link.and_then(|it| it.sandbox_side.as_ref()) {
            let namespace = json!({ "type": "network", "path": side.path() });
            replace(&mut config["linux"]["namespaces"], "type", namespace);
        } else if *stack == Stack::Gvisor {
            command.arg("--network=none");
        }
        fs::write(bundle.join(oci::CONFIG_FILE), config.to_string())?;
        let upper = if task.data.is_some() { work_dir.upper_layer() } else { bundle.join("upper") };
        // A runsc that was killed leaves this file, and the next then refuses to start. Usually
        // there is none to remove.
        let _ = fs::remove_file(upper.join(format!(".gvisor.filestore.{}", self.name())));
        mount_overlay(&mut command, &work_dir.root.tree(), &upper, &bundle)?;
        command.arg("run").arg("--bundle").arg(bundle).arg(self.name());
        Ok(command)
    }

    pub fn run_in_containerd(&self, runtime: &str, script: &str) -> Command {
        drop(Removal(self.removal()));
        let mut command = self.command();
        command.args(["run", "--rm", "--read-only", "--env", "PATH=/bin", "--runtime", runtime]);
        command.args(["--mount", "type=tmpfs,src=tmpfs,dst=/tmp"]);
        if self.task.data.is_some() {
            // The data is a volume, since the snapshotter would copy it up.
            let data = self.work_dir.data();
            let mount = format!("type=bind,src={},dst={DATA},options=rbind:rw", data.display());
            command.args(["--mount", &mount]);
        }
        if let Some(side) = self.task.link.and_then(|it| it.sandbox_side.as_ref()) {
            command.args(["--with-ns", &format!("network:{}", side.path())]);
        }
        command.arg("--rootfs").arg(self.work_dir.root.tree());
        command.arg(self.name()).args(["/bin/sh", "-c", script]);
        command
    }

    /// The commands that remove a container whose client was killed.
    pub fn removal(&self) -> Vec<Command> {
        let steps: &[&[&str]] = match self.stack {
            Stack::Runc | Stack::Gvisor => &[&["delete", "--force"]],
            Stack::Containerd(_) => &[&["task", "delete", "--force"], &["container", "delete"]],
            _ => &[],
        };
        let command = |words: &&[&str]| {
            let mut command = self.command();
            command.args(*words).arg(self.name());
            command
        };
        steps.iter().map(command).collect()
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.program);
        command.args(self.platform.map(|platform| format!("--platform={platform}")));
        command
    }

    /// runsc takes the start of a name for the whole, so none may start with another.
    fn name(&self) -> String {
        let dir = self.work_dir.dir().file_name().unwrap_or_default();
        format!("{}-{:03}", dir.display(), self.task.number)
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        for command in &mut self.0 {
            // The command fails if there is nothing to remove.
            let _ = output_of(command);
        }
    }
}

/// Puts `item` in `list`, in place of any with the same `key`.
fn replace(list: &mut Value, key: &str, item: Value) {
    if let Some(list) = list.as_array_mut() {
        list.retain(|it| it[key] != item[key]);
        list.push(item);
    }
}

/// Mounts the bundle's root, in a namespace that ends with `command`.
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
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(enter) };
    Ok(())
}
