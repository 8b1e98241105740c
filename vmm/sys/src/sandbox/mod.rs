//! Confines each of Turnstile's threads to what its job takes. `SECURITY.md` says what that is worth.
//!
//! Linux keeps capabilities, Landlock domains and seccomp filters for each thread, and a new thread
//! inherits all three. `policy.rs` lists the system calls of each [`Role`], and each kind of device
//! adds its own as a [`DevicePolicy`].

mod calls;
mod custom;
mod files;
mod filter;
mod policy;
mod qemu;
pub mod rules;
pub mod vfio;
mod violation;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub use calls::Rule;
pub use custom::CustomFilters;
pub use files::Access;
use files::Files;
use filter::Filter;
pub use policy::{DevicePolicy, Policy, Role};
pub use qemu::QemuSandbox;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
pub use syscalls::Sysno;
pub use violation::report_violations;

/// The restrictions that threads can be put under.
#[derive(Debug)]
pub struct Sandbox {
    /// `None` if there are to be no built-in seccomp filters.
    policy: Option<Policy>,
    custom: Option<Arc<CustomFilters>>,
    files: Files,
}

impl Sandbox {
    /// A sandbox in which no path can be used but `paths`, of which any may be missing. Descriptors
    /// that are open stay as they are. If `policy` is `None`, it filters no system call.
    pub fn new(policy: Option<Policy>, paths: &[(PathBuf, Access)]) -> io::Result<Self> {
        Ok(Self { policy, custom: None, files: Files::allow(paths)? })
    }

    /// Filters system calls by the user's own programs, in place of the policy.
    #[must_use]
    pub fn with_custom_filters(self, filters: Arc<CustomFilters>) -> Self {
        Self { custom: Some(filters), ..self }
    }

    /// Whether this host's kernel has Landlock. If not, only system calls are restricted.
    pub fn restricts_paths(&self) -> bool {
        self.files.is_enforced()
    }

    /// Puts this thread in the sandbox for good, without any capability.
    pub fn enter(&self, role: Role) -> io::Result<()> {
        drop_privileges()?;
        self.files.enforce()?;
        self.narrow(role)
    }

    /// Adds the filter of `role` to the restrictions that this thread has from a [`Role::Launcher`].
    pub fn narrow(&self, role: Role) -> io::Result<()> {
        match (&self.custom, &self.policy) {
            (Some(custom), Some(policy)) => custom.install(role, policy),
            (Some(custom), None) => custom.install(role, &Policy::default()),
            (None, Some(policy)) => filter_calls(role, policy),
            (None, None) => Ok(()),
        }
    }
}

/// Installs only the seccomp filter, on a thread that has `no_new_privs` set.
pub fn filter_calls(role: Role, policy: &Policy) -> io::Result<()> {
    violation::watch_this_thread();
    Filter::for_role(role, &policy.calls(role)).install()
}

/// Takes every capability from this thread, and the means to regain one by running a program.
pub fn drop_privileges() -> io::Result<()> {
    let none = CapabilitySet::empty();
    set_no_new_privs(true)?;
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(())
}
