//! The error of this crate.

use std::io;
use std::path::PathBuf;

use turnstile_sys::ActionError;

/// Why a directory is not served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The directory is missing, unreadable, or no directory.
    #[error("cannot share {}: {cause}", dir.display())]
    Directory {
        /// The path that was given.
        dir: PathBuf,
        /// What opening it gave.
        cause: io::Error,
    },
    /// There are no request queues, or too many.
    #[error("a share has 1 to {max} request queues, not {requested}")]
    Queues {
        /// The number that was asked for.
        requested: u16,
        /// The most that a share may have.
        max: u16,
    },
    /// The DAX window has a size that a guest cannot use.
    #[error("a DAX window is a positive multiple of 2 MiB, not {0} bytes")]
    Window(u64),
    /// The two options contradict each other.
    #[error("writeback needs the guest's cache: drop it, or use the cache mode auto or always")]
    WritebackWithoutCache,
    /// Later mounts were asked for on a read-only share.
    #[error("a share that follows mounts cannot be read-only, since those would not be")]
    ReadOnlyMounts,
    /// The owner is not one that a file can have.
    #[error("an owner is UID or UID:GID, in numbers below 4294967295")]
    Owner,
    /// The program would not know that it is to be the server.
    #[error(
        "sharing a directory runs this program again as its server: call `serve_if_child()` \
         first in `main`"
    )]
    NoEntryPoint,
    /// The host offers no way to confine the server.
    #[error(
        "cannot confine the file server to {}: no mount namespace ({namespace}) and no Landlock \
         ({landlock}). Allow user namespaces, or add landlock to the kernel's lsm= list",
        dir.display()
    )]
    Unconfined {
        /// The directory.
        dir: PathBuf,
        /// Why there is no mount namespace.
        namespace: io::Error,
        /// Why there is no Landlock.
        landlock: io::Error,
    },
    /// The host refused something that the server needs.
    #[error("the file server {0}")]
    Host(ActionError),
    /// The child could not start, for this reason.
    #[error("{0}")]
    Child(String),
    /// The VMM broke the vhost-user protocol.
    #[error("the file server cannot follow the VMM: {0}")]
    Frontend(String),
}

impl From<ActionError> for Error {
    fn from(error: ActionError) -> Self {
        Self::Host(error)
    }
}
