//! The ways to run a script: on the host, in a container, or in a VM.

mod containers;
mod name;
mod peers;
mod sandbox;
mod turnstile;

use std::env;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
pub use name::Stack;
use sandbox::{END, UP};
pub use sandbox::{Ready, Sandbox};

use crate::network::Link;
use crate::program::{find, output_of, version_of};
use crate::trial::Skip;
use crate::workshop::Workshop;

/// Where a sandbox has the data.
const DATA: &str = "/mnt";

/// A stack that this host has.
pub struct Launcher<'a> {
    pub stack: Stack,
    pub version: String,
    pub workshop: &'a Workshop<'a>,
    program: PathBuf,
    /// Before all others.
    flags: Vec<String>,
}

/// What a sandbox is to do.
#[derive(Clone)]
pub struct Task<'a> {
    /// For BusyBox's shell, with `$INPUTS` and, given `data`, `$DATA`.
    pub script: String,
    /// These two are for VMs.
    pub cpus: usize,
    pub memory_mib: u64,
    pub data: Option<Data>,
    pub link: Option<&'a Link>,
    /// Among those that run at once.
    pub number: u16,
    /// More for Turnstile.
    pub flags: &'a [&'a str],
}

/// How a VM's disk with the workshop's data is served.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Data {
    Cached,
    /// Past the host's page cache, if the VMM can do that.
    Direct,
}

impl Task<'_> {
    pub fn new(script: impl Into<String>) -> Self {
        let script = script.into();
        Self { script, cpus: 1, memory_mib: 512, data: None, link: None, number: 0, flags: &[] }
    }
}

impl<'a> Launcher<'a> {
    /// Fails with the reason why the host lacks it.
    pub fn find(stack: &Stack, workshop: &'a Workshop<'a>, stop: BorrowedFd<'_>) -> Result<Self> {
        let settings = workshop.settings;
        let given_or = |given: &Option<PathBuf>, name| given.clone().map_or_else(|| find(name), Ok);
        let program = match stack {
            Stack::Host => workshop.root.bin("sh"),
            Stack::Runc => find("runc")?,
            Stack::Gvisor => find("runsc")?,
            Stack::Firecracker => given_or(&settings.firecracker, "firecracker")?,
            Stack::CloudHypervisor => given_or(&settings.cloud_hypervisor, "cloud-hypervisor")?,
            Stack::Qemu => given_or(&settings.qemu, "qemu-system-x86_64")?,
            Stack::Containerd(_) => find("ctr")?,
            _ => env::current_exe()?,
        };
        ensure!(*stack != Stack::Vfio || !workshop.devices.is_empty(), "no --device is given");
        let is_container = matches!(stack, Stack::Runc | Stack::Gvisor | Stack::Containerd(_));
        ensure!(!is_container || rustix::process::geteuid().is_root(), "it needs root");
        let version = if *stack == Stack::Host { "itself".into() } else { version_of(&program)? };
        let launcher = Self { stack: stack.clone(), version, workshop, program, flags: Vec::new() };
        match stack {
            Stack::Gvisor => containers::choose_platform(launcher, stop),
            Stack::Containerd(_) => output_of(launcher.command().arg("version")).map(|_| launcher),
            _ => Ok(launcher),
        }
    }

    /// Does all that can be done before a start is timed.
    pub fn prepare(&self, task: &Task<'_>) -> Result<Ready> {
        // Only a drive that the user has named has been confirmed.
        let settings = self.workshop.settings;
        let is_confirmed = !settings.devices.is_empty() && settings.overwrites_device();
        let writes_device = self.stack == Stack::Vfio && task.data.is_some();
        ensure!(is_confirmed || !writes_device, Skip("it has no --device to overwrite".into()));
        let script = self.whole_script(task)?;
        let mut command = match &self.stack {
            Stack::Host => {
                let mut shell = self.command();
                shell.args(["-c", &script]).env("PATH", self.workshop.root.bin(""));
                shell
            }
            Stack::Runc | Stack::Gvisor => containers::runtime(self, task, &script)?,
            Stack::Containerd(runtime) => containers::containerd(self, task, runtime, &script),
            stack if stack.is_peer() => peers::command(self, task, &script)?,
            _ => turnstile::command(self, task, &script)?,
        };
        command.current_dir(self.workshop.dir());
        if let Some(link) = task.link {
            let inside = link.sandbox_side.as_ref().filter(|_| self.stack == Stack::Host);
            inside.unwrap_or(link.own_side()).hold(&mut command)?;
        }
        Ok(Ready::new(command, self.stack.is_peer(), containers::clean_up(self, task)))
    }

    /// It prints [`UP`] before the task's own, and [`END`] and the status once its disk is clean.
    fn whole_script(&self, task: &Task<'_>) -> Result<String> {
        let [data, inputs] = match self.stack {
            Stack::Host => [self.workshop.data(), self.workshop.root.inputs()],
            _ => [DATA.into(), "/inputs".into()],
        };
        let [data, inputs] = [&data, &inputs].map(|it| it.to_str().context("a path is no text"));
        let (before, after) = match task.data.and(turnstile::mount_command(&self.stack)) {
            Some(mount) => (format!("{mount} {DATA} && "), format!("umount {DATA}; ")),
            None => Default::default(),
        };
        Ok(format!(
            "DATA='{}' INPUTS='{}'; {before}echo {UP} && {{ {}\n}}; status=$?; {after}echo {END} $status",
            data?, inputs?, task.script
        ))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.flags);
        command
    }
}
