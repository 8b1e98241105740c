//! Builds the initramfs that holds Turnstile's PID 1 and a kernel's modules.
//!
//! Distribution kernels keep the drivers for a root disk in modules. [`Modules`] finds them on the
//! host, and [`for_guest`] packs those that a guest needs with a PID 1 that loads them and mounts
//! the root. [`Archive`] makes other initramfs images around the same PID 1.

mod archive;
mod cached;
mod cpio;
mod guest;
mod index;
mod modules;
#[cfg(test)]
mod testing;

use std::env;
use std::io;
use std::path::PathBuf;

pub use archive::Archive;
pub use cached::CachedKernel;
pub use guest::{Needs, for_guest};
pub use modules::Modules;

/// Why an initramfs could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the files that `depmod` writes cannot be read.
    #[error("cannot read {}: {cause}; `depmod` writes that file", path.display())]
    Index {
        /// The file.
        path: PathBuf,
        /// What reading it gave.
        cause: io::Error,
    },
    /// A module that `modules.dep` lists cannot be read or decompressed.
    #[error("cannot read the kernel module {}: {cause}", path.display())]
    Module {
        /// The module's file.
        path: PathBuf,
        /// What reading it gave.
        cause: io::Error,
    },
    /// The start of the root image cannot be read.
    #[error("cannot read the root image: {0}")]
    Root(io::Error),
    /// The set-up has no encoding.
    #[error("cannot encode the guest's set-up: {0}")]
    Setup(io::Error),
}

/// The directory in which kernels are kept: `$TURNSTILE_CACHE`, else
/// `$XDG_CACHE_HOME/turnstile`, else `~/.cache/turnstile`. It may not exist yet.
pub fn cache_dir() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("TURNSTILE_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("turnstile")))
        .or_else(|| Some(env::home_dir()?.join(".cache/turnstile")))
}
