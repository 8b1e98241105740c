//! Confines each of Turnstile's threads to what its job takes. `SECURITY.md` says what that is worth.
//!
//! Linux keeps capabilities, Landlock domains and seccomp filters for each thread, and a new thread
//! inherits all three. `policy.rs` lists the system calls of each [`Role`].

mod files;
mod filter;
mod policy;
mod qemu;
mod requests;
mod violation;

use std::io;
use std::path::PathBuf;

pub use files::Access;
use files::Files;
use filter::Filter;
pub use policy::{Role, Uses};
pub use qemu::QemuSandbox;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
pub use violation::report_violations;

/// What threads can be put in.
#[derive(Debug)]
pub struct Sandbox {
    /// Nothing if there are to be no seccomp filters.
    uses: Option<Uses>,
    files: Files,
}

impl Sandbox {
    /// One in which no path can be used but `paths`, of which any may be missing. Descriptors that
    /// are open stay as they are. Without `uses`, it filters no system call.
    pub fn new(uses: Option<Uses>, paths: &[(PathBuf, Access)]) -> io::Result<Self> {
        Ok(Self { uses, files: Files::allow(paths)? })
    }

    /// Whether this host's kernel has Landlock. Without it, only system calls are restricted.
    pub fn restricts_paths(&self) -> bool {
        self.files.is_enforced()
    }

    /// Puts this thread in it for good, without any capability.
    pub fn enter(&self, role: Role) -> io::Result<()> {
        drop_privileges()?;
        self.files.enforce()?;
        self.narrow(role)
    }

    /// For a thread that a [`Role::Launcher`] has started.
    pub fn narrow(&self, role: Role) -> io::Result<()> {
        self.uses.map_or(Ok(()), |uses| filter_calls(role, uses))
    }
}

/// Only the seccomp filter, for a thread that has `no_new_privs` set.
pub fn filter_calls(role: Role, uses: Uses) -> io::Result<()> {
    violation::watch_this_thread();
    Filter::for_role(role, &policy::calls(role, uses)).install()
}

/// Takes every capability from this thread, and the means to regain one by running a program.
fn drop_privileges() -> io::Result<()> {
    let none = CapabilitySet::empty();
    set_no_new_privs(true)?;
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(())
}
