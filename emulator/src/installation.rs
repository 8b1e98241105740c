//! Finds QEMU and the kernel that the emulated host boots.

use std::env;
use std::path::PathBuf;

use rustix::fs::{Access, access};
use turnstile_initramfs::CachedKernel;

use crate::{Error, QemuInfo};

/// What this machine must have to emulate a host.
#[derive(Clone, Debug)]
pub struct Installation {
    /// The QEMU that was found.
    pub qemu: QemuInfo,
    pub(crate) kernel: CachedKernel,
}

impl Installation {
    /// Finds both parts, or says how to get the first that is missing.
    pub fn find() -> Result<Self, Error> {
        Ok(Self { qemu: find_qemu()?, kernel: find_kernel()? })
    }
}

/// The kernel that the emulated host boots.
pub fn find_kernel() -> Result<CachedKernel, Error> {
    CachedKernel::find().map_err(Error::NoKernel)
}

/// Finds QEMU, and runs it twice to learn what it can do.
pub fn find_qemu() -> Result<QemuInfo, Error> {
    find_program("qemu-system-x86_64", &[]).map(QemuInfo::probe).ok_or(Error::NoQemu)
}

/// Looks for a program on the `PATH`, and then in `other_dirs`.
pub fn find_program(name: &str, other_dirs: &[&str]) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(other_dirs.iter().map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}
