//! The ways to run a script: on the host, in a container, or in a VM.

mod containers;
mod running;
mod task;
mod vm;

use std::env;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use containers::Runtime;
use running::{END, UP};
pub use running::{NO_START, Ready, Sandbox};
use task::DATA;
pub use task::Task;
use turnstile_harness::host;
use turnstile_harness::process::{Interrupted, Limits};
use turnstile_harness::program::{find, output_of, version_of};
pub use vm::UNCOUNTED;

use crate::instruction_clock;
use crate::stack::Stack;
use crate::work_dir::WorkDir;

/// gVisor's platforms, the best first. The paper's is `kvm`.
const PLATFORMS: [&str; 3] = ["kvm", "systrap", "ptrace"];
/// A platform that does not work may hang.
const PLATFORM_TIMEOUT: Duration = Duration::from_secs(30);

/// A stack that this host has.
pub struct Launcher<'a> {
    pub stack: Stack,
    pub version: String,
    pub work_dir: &'a WorkDir<'a>,
    program: PathBuf,
    platform: Option<&'static str>,
}

impl<'a> Launcher<'a> {
    /// Fails with the reason why the host lacks the stack.
    pub fn find(stack: Stack, work_dir: &'a WorkDir<'a>, stop: BorrowedFd<'_>) -> Result<Self> {
        let settings = work_dir.settings;
        let given_or = |given: &Option<PathBuf>| match given {
            Some(path) => Ok(path.clone()),
            None => find(vm::vmm(&stack).program()),
        };
        let program = match stack {
            Stack::Host => work_dir.root.bin("sh"),
            Stack::Runc => find("runc")?,
            Stack::Gvisor => find("runsc")?,
            Stack::Firecracker => given_or(&settings.firecracker)?,
            Stack::CloudHypervisor => given_or(&settings.cloud_hypervisor)?,
            Stack::Qemu => given_or(&settings.qemu)?,
            Stack::Containerd(_) => find("ctr")?,
            _ => env::current_exe()?,
        };
        ensure!(stack != Stack::Vfio || !work_dir.functions.is_empty(), "no --device is given");
        ensure!(!stack.is_container() || host::is_root(), "it needs root");
        let version = if stack == Stack::Host { "itself".into() } else { version_of(&program)? };
        if settings.instruction_clock {
            instruction_clock::copy_up(&program)?;
        }
        let mut launcher = Self { stack, version, work_dir, program, platform: None };
        if launcher.stack == Stack::Gvisor {
            launcher.choose_platform(stop)?;
        } else if let Stack::Containerd(_) = launcher.stack {
            // This asks the daemon.
            output_of(Command::new(&launcher.program).arg("version"))?;
        }
        log::debug!(
            "stack {} is {}: {}",
            launcher.stack,
            launcher.program.display(),
            launcher.version
        );
        Ok(launcher)
    }

    /// Does all that can be done before a start is timed.
    pub fn prepare(&self, task: &Task<'_>) -> Result<Ready> {
        let Self { stack, work_dir, program, platform, .. } = self;
        let script = self.whole_script(task)?;
        let runtime = Runtime { stack, work_dir, program, platform: *platform, task };
        let mut command = match stack {
            Stack::Host => {
                let mut shell = Command::new(program);
                shell.args(["-c", &script]).env("PATH", work_dir.root.bin(""));
                shell
            }
            Stack::Runc | Stack::Gvisor => runtime.run_bundle(&script)?,
            Stack::Containerd(name) => runtime.run_in_containerd(name, &script),
            _ => vm::command(stack, program, work_dir, task, &script)?,
        };
        command.current_dir(work_dir.dir());
        if let Some(link) = task.link {
            let namespace = match &link.sandbox_side {
                Some(inside) if *stack == Stack::Host => inside,
                _ => &link.own_side,
            };
            namespace.start_inside(&mut command)?;
        }
        Ok(Ready { command, needs_terminal: stack.is_peer(), removal: runtime.removal() })
    }

    /// Runs a sandbox that does nothing.
    pub fn start_once(&self, limits: Limits<'_>) -> Result<()> {
        self.prepare(&Task::new("true"))?.start(limits)?.finish().map(drop)
    }

    /// Adds [`UP`] before the task's script, and [`END`] with the status once the disk is clean.
    fn whole_script(&self, task: &Task<'_>) -> Result<String> {
        let [data, inputs] = match self.stack {
            Stack::Host => [self.work_dir.data(), self.work_dir.root.inputs()],
            _ => [DATA.into(), "/inputs".into()],
        };
        let [data, inputs] = [&data, &inputs].map(|it| it.to_str().context("a path is no text"));
        let (before, after) = match task.data.and(vm::mount_command(&self.stack)) {
            Some(mount) => (format!("{mount} {DATA} && "), format!("umount {DATA}; ")),
            None => Default::default(),
        };
        Ok(format!(
            "DATA='{}' INPUTS='{}'; {before}echo {UP} && {{ {}\n}}; status=$?; {after}echo {END} $status",
            data?, inputs?, task.script
        ))
    }

    fn choose_platform(&mut self, stop: BorrowedFd<'_>) -> Result<()> {
        let limits = Limits { timeout: PLATFORM_TIMEOUT, stop: Some(stop) };
        let mut outcome = Ok(());
        for platform in PLATFORMS {
            self.platform = Some(platform);
            outcome = self.start_once(limits);
            match &outcome {
                Ok(()) => {
                    self.version += &format!(", on {platform}");
                    break;
                }
                Err(error) if error.is::<Interrupted>() => break,
                Err(error) => log::debug!("gVisor does not run on {platform}: {error:#}"),
            }
        }
        outcome.context("none of its platforms works")
    }
}
