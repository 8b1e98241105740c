//! Confines this command's own threads. The library sees to those of the VM.

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::thread::{self, JoinHandle};

use clap::Args;
use turnstile_sys::sandbox::{Access, Role, Sandbox, Uses};

use crate::failure::Failure;

static FOR_HELPERS: OnceLock<Sandbox> = OnceLock::new();

#[derive(Clone, Copy, Debug, Args)]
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

    /// For the threads that [`spawn`] starts from now on. A violation ends the process with `status`.
    pub fn prepare(self, status: u8) -> Result<(), Failure> {
        // While it can still be found out.
        turnstile_emulator::is_emulated_host();
        turnstile_sys::sandbox::report_violations(status).map_err(failed)?;
        if let Some(sandbox) = self.make(Uses::default(), &[])? {
            FOR_HELPERS.get_or_init(|| sandbox);
        }
        Ok(())
    }

    /// Confines this thread for good.
    pub fn enter(self) -> Result<(), Failure> {
        confine_helper().map_err(failed)
    }

    /// Likewise, but it may still open images in `dirs`, and give them to the VM.
    pub fn enter_to_change_images(self, dirs: &[PathBuf]) -> Result<(), Failure> {
        let sandbox = self.make(Uses { storage: true, ..Uses::default() }, dirs)?;
        sandbox.map_or(Ok(()), |it| it.enter(Role::Plug)).map_err(failed)
    }

    fn make(self, uses: Uses, dirs: &[PathBuf]) -> Result<Option<Sandbox>, Failure> {
        let sockets = turnstile_api::control::directory().ok().map(|it| (it, Access::Remove));
        let paths: Vec<_> =
            dirs.iter().map(|it| (it.clone(), Access::Use)).chain(sockets).collect();
        let make = || Sandbox::new((!self.no_seccomp).then_some(uses), &paths);
        (!self.no_sandbox).then(make).transpose().map_err(failed)
    }
}

/// For a thread that is needed before the main one can be confined, and so cannot inherit that.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // If it cannot be confined then nor can the main thread, which says so.
    thread::Builder::new().name(name.into()).spawn(|| drop(confine_helper().map(|()| work())))
}

fn confine_helper() -> io::Result<()> {
    FOR_HELPERS.get().map_or(Ok(()), |sandbox| sandbox.enter(Role::Frontend))
}

fn failed(error: io::Error) -> Failure {
    Failure::host("enter the sandbox (--no-sandbox does without it)", error)
}
