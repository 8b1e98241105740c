//! Why a program could not be run to its end on the emulated host.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use turnstile_sys::ActionError;

/// A failure of the emulated host, as opposed to one of the program that it runs.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// QEMU is not installed.
    #[error("qemu-system-x86_64 is not on the PATH; install the package qemu-system-x86")]
    NoQemu,
    /// Nothing on this host could keep QEMU from the user's files.
    #[error(
        "QEMU cannot be kept from your files: it refuses Turnstile's plug-in, and the kernel has \
         no Landlock; `turnstile doctor` says how to get either, and --no-sandbox does without"
    )]
    CannotConfine,
    /// The cache has no distribution kernel.
    #[error("{} holds no kernel for the emulated host; `turnstile kernel` puts one there", .0.display())]
    NoKernel(PathBuf),
    /// The emulated host's initramfs could not be built.
    #[error("cannot build the emulated host's initramfs: {0}")]
    Initramfs(#[from] turnstile_initramfs::Error),
    /// The input files do not fit into the emulated host's initramfs.
    #[error("the files to copy to the emulated host have {mib} MiB, and it takes {limit} MiB")]
    TooLarge {
        /// Their total size.
        mib: usize,
        /// The most that fits.
        limit: usize,
    },
    /// An image became shorter while the emulated host was using it.
    #[error("{} was truncated under the guest, which may have read zeroes in place of its end", .0.display())]
    Truncated(PathBuf),
    /// A system call failed on this machine.
    #[error(transparent)]
    Io(io::Error),
    /// The emulated host crashed, hung while starting, or could not do its job.
    #[error("the emulated host failed: {reason}{}{log}", if log.is_empty() { "" } else { "\n" })]
    Failed {
        /// What went wrong.
        reason: String,
        /// The last that QEMU and the emulated host's kernel said.
        log: String,
    },
}

impl<A: Display> From<ActionError<A>> for Error {
    fn from(error: ActionError<A>) -> Self {
        Self::Io(error.into())
    }
}
