//! Finds QEMU and the kernel that the emulated host boots.

use std::env;
use std::path::PathBuf;

use rustix::fs::{Access, access};
use turnstile_initramfs::CachedKernel;

use crate::{Error, QemuInfo};

/// What this machine must have to emulate a host.
#[derive(Clone, Debug)]
pub struct Installation {
    pub(crate) qemu: PathBuf,
    pub(crate) abilities: QemuInfo,
    pub(crate) kernel: CachedKernel,
}

impl Installation {
    /// Finds both parts, or says how to get the first that is missing.
    pub fn find() -> Result<Self, Error> {
        let qemu = find_qemu()?;
        let kernel = find_kernel()?;
        Ok(Self { abilities: QemuInfo::of(&qemu), qemu, kernel })
    }

    /// What the QEMU that was found gets right.
    pub fn abilities(&self) -> &QemuInfo {
        &self.abilities
    }
}

/// The kernel that the emulated host boots.
pub fn find_kernel() -> Result<CachedKernel, Error> {
    CachedKernel::find().map_err(Error::NoKernel)
}

/// Where QEMU is.
pub fn find_qemu() -> Result<PathBuf, Error> {
    find_program("qemu-system-x86_64", &[]).ok_or(Error::NoQemu)
}

/// Looks for a program on the `PATH`, and then in `other_dirs`.
pub fn find_program(name: &str, other_dirs: &[&str]) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(other_dirs.iter().map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}
