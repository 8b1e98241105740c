//! Confines this command's own threads. The library sees to those of the VM.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use clap::Args;
use serde::{Deserialize, Serialize};
use turnstile_sys::sandbox::{Access, CustomFilters, Policy, Role, Sandbox};
use turnstile_sys::{ActionError, Context};

use crate::failure::Failure;
use crate::threads;

const ENTER: &str = "enter the sandbox (--no-sandbox does without it)";

/// The sandbox of the command's own threads, once it is made.
static FRONTEND: OnceLock<Sandbox> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, Args, Serialize, Deserialize)]
pub struct SandboxArgs {
    /// Filter no system calls. The rest of the sandbox stays
    #[arg(long)]
    no_seccomp: bool,

    /// Confine nothing but the file server, as for a debugger
    #[arg(long)]
    no_sandbox: bool,
}

impl SandboxArgs {
    pub fn level(self) -> turnstile::Sandbox {
        match self {
            Self { no_sandbox: true, .. } => turnstile::Sandbox::Off,
            Self { no_seccomp: true, .. } => turnstile::Sandbox::WithoutSeccomp,
            _ => turnstile::Sandbox::On,
        }
    }

    /// Makes the sandbox for [`enter`] and [`spawn`]. A violation ends the process with `status`.
    pub fn prepare(self, status: u8) -> Result<(), Failure> {
        // The first call reads `/proc`, which the sandbox will forbid.
        turnstile_emulator::is_emulated_host();
        turnstile_sys::sandbox::report_violations(status).context(ENTER)?;
        if !self.no_sandbox {
            let sandbox = self.make(Policy::default(), Vec::new()).context(ENTER)?;
            FRONTEND.get_or_init(|| sandbox);
        }
        Ok(())
    }

    /// Confines this thread for good, as the one that attends to a VM with the devices of `policy`.
    pub fn enter_as(
        self,
        role: Role,
        policy: Policy,
        filters: Option<Arc<CustomFilters>>,
    ) -> Result<(), ActionError> {
        if self.no_sandbox {
            return Ok(());
        }
        let mut sandbox = self.make(policy, vec![page_map()]).context(ENTER)?;
        if let Some(filters) = filters {
            sandbox = sandbox.with_custom_filters(filters);
        }
        sandbox.enter(role).context(ENTER)
    }

    /// Confines this thread for good, but lets it save a VM that has the devices of `policy`.
    pub fn enter_to_save(self, policy: Policy) -> io::Result<()> {
        if self.no_sandbox {
            return Ok(());
        }
        Sandbox::new(if self.no_seccomp { None } else { Some(policy) }, &[page_map()])?
            .enter(Role::Snapshot)
    }

    /// Confines the keeper of a detached VM's log for good.
    pub fn enter_to_keep_log(self) -> io::Result<()> {
        if self.no_sandbox {
            return Ok(());
        }
        let policy = if self.no_seccomp { None } else { Some(Policy::default()) };
        Sandbox::new(policy, &[])?.enter(Role::LogKeeper)
    }

    fn make(self, policy: Policy, mut paths: Vec<(PathBuf, Access)>) -> io::Result<Sandbox> {
        if let Ok(sockets) = turnstile_api::control::directory() {
            paths.push((sockets, Access::Remove));
        }
        Sandbox::new(if self.no_seccomp { None } else { Some(policy) }, &paths)
    }
}

/// Where the page map is, which says which of the guest's pages are in use.
fn page_map() -> (PathBuf, Access) {
    ("/proc/self/task".into(), Access::Read)
}

/// Confines this thread for good, if [`SandboxArgs::prepare`] has made a sandbox.
pub fn enter() -> Result<(), ActionError> {
    match FRONTEND.get() {
        Some(sandbox) => sandbox.enter(Role::Frontend).context(ENTER),
        None => Ok(()),
    }
}

/// Starts a confined thread before the main one is confined, whose sandbox it would inherit.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    threads::spawn(name, || {
        // If this thread cannot be confined then nor can the main one, which says so.
        if enter().is_ok() {
            work();
        }
    })?;
    Ok(())
}
