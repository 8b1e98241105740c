//! Finds QEMU and the kernel that the emulated host boots.

use std::path::PathBuf;
use std::{env, io};

use rustix::fs::{Access, access};
use turnstile_initramfs::{CachedKernel, Modules, cache_dir};

use crate::{Error, QemuInfo};

/// What this machine must have to emulate a host.
#[derive(Clone, Debug)]
pub struct Installation {
    /// The QEMU that was found.
    pub qemu: QemuInfo,
    pub(crate) kernel: PathBuf,
    /// The kernel's modules, unless it has everything built in.
    pub(crate) modules: Option<Modules>,
}

impl Installation {
    /// Finds both parts, or says how to get the first that is missing.
    pub fn find() -> Result<Self, Error> {
        let qemu = find_qemu()?;
        let kernel = find_kernel()?;
        Ok(Self { qemu, kernel: kernel.image().into(), modules: Some(kernel.modules().clone()) })
    }

    /// Finds QEMU and the kernel that has iommufd, which distributions' kernels may lack.
    pub(crate) fn find_with_iommufd() -> io::Result<Self> {
        let kernel = cache_dir().unwrap_or_default().join("host/vmlinux");
        if !kernel.is_file() {
            let missing = kernel.display();
            return Err(io::Error::other(format!(
                "{missing} is missing; `resources/kernels/build --host` makes it"
            )));
        }
        Ok(Self { qemu: find_qemu().map_err(io::Error::other)?, kernel, modules: None })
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
