//! Starts QEMU with no more than it needs. `SECURITY.md` says what is left to it.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io, ptr};

use turnstile_sys::ChildGuard;
use turnstile_sys::sandbox::{Access, QemuSandbox};
use vmm_sys_util::signal::create_sigset;

use crate::Error;

/// Where distributions keep QEMU's libraries, modules and firmware. None holds a user's data.
const SYSTEM_DIRS: [&str; 10] = [
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/share",
    "/nix/store",
    "/gnu/store",
];
/// Where a QEMU that is installed elsewhere keeps them, below the directory that holds its `bin`.
const PREFIX_DIRS: [&str; 4] = ["lib", "lib64", "libexec", "share/qemu"];
/// The loader's index, and the setting that QEMU checks before it maps memory without reserving it.
const SYSTEM_FILES: [&str; 2] = ["/etc/ld.so.cache", "/proc/sys/vm/overcommit_memory"];

/// The variables that tell QEMU where its parts are. Any other may hold a secret.
const VARIABLES: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "QEMU_MODULE_DIR"];

/// QEMU must outlive the guest's shutdown when a service manager signals every process at once.
/// Blocking SIGXFSZ makes a write past `ulimit -f` fail, so that the guest sees an I/O error.
const BLOCKED_SIGNALS: [libc::c_int; 5] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGXFSZ];

/// How much of the sandbox QEMU is put in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confinement {
    /// No capabilities, no files but its own parts and those handed in, and a system call filter.
    Full,
    /// No capabilities and no other files, but every system call.
    WithoutSeccomp,
    /// QEMU has the user's rights.
    None,
}

impl Confinement {
    /// Refuses a full confinement that would leave the user's files readable.
    pub(crate) fn check(self, has_landlock: bool, loads_plugin: bool) -> Result<(), Error> {
        if self == Self::Full && !has_landlock && !loads_plugin {
            return Err(Error::CannotConfine);
        }
        Ok(())
    }

    /// The sandbox for the program `qemu`, which is to boot `kernel`.
    pub(crate) fn sandbox(self, qemu: &Path, kernel: &Path) -> io::Result<Option<QemuSandbox>> {
        if self == Self::None {
            return Ok(None);
        }
        let qemu = qemu.canonicalize()?;
        let mut parts: Vec<PathBuf> = SYSTEM_DIRS.map(PathBuf::from).into();
        if let Some(prefix) = qemu.ancestors().nth(2) {
            parts.extend(PREFIX_DIRS.map(|dir| prefix.join(dir)));
        }
        if let Some(dirs) = env::var_os("LD_LIBRARY_PATH") {
            parts.extend(env::split_paths(&dirs).filter(|dir| dir.is_absolute()));
        }
        parts.extend(env::var_os("QEMU_MODULE_DIR").map(PathBuf::from));
        parts.push(qemu);

        let mut paths = vec![(kernel.into(), Access::Read)];
        paths.extend(SYSTEM_FILES.map(|path| (path.into(), Access::Read)));
        paths.extend(parts.into_iter().map(|path| (path, Access::Run)));
        QemuSandbox::new(&paths, self == Self::Full).map(Some)
    }
}

/// Starts QEMU in `sandbox`, with the descriptors `shared` and no others.
pub(crate) fn spawn(
    mut command: Command,
    shared: &[BorrowedFd<'_>],
    sandbox: Option<QemuSandbox>,
) -> io::Result<ChildGuard> {
    command.env_clear();
    for name in VARIABLES {
        if let Some(value) = env::var_os(name) {
            command.env(name, value);
        }
    }
    let blocked = create_sigset(&BLOCKED_SIGNALS)?;
    let confine = move || {
        // SAFETY: the call only reads the set.
        unsafe { libc::sigprocmask(libc::SIG_BLOCK, &raw const blocked, ptr::null_mut()) };
        match &sandbox {
            Some(sandbox) => sandbox.enter(),
            None => Ok(()),
        }
    };
    // SAFETY: both steps only make system calls.
    unsafe { ChildGuard::spawn_after(command, shared, confine) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_landlock_or_the_plugin_must_keep_files_closed() {
        assert!(Confinement::Full.check(true, false).is_ok());
        assert!(Confinement::Full.check(false, true).is_ok());
        assert!(matches!(Confinement::Full.check(false, false), Err(Error::CannotConfine)));
        assert!(Confinement::None.check(false, false).is_ok());
    }
}
