//! The error of this crate.

use std::io;
use std::path::PathBuf;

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
    /// The set-up has no encoding.
    #[error("cannot encode the guest's set-up: {0}")]
    Setup(io::Error),
}
