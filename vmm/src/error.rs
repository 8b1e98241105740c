//! What can go wrong.

use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use turnstile_sys::ActionError;
pub(crate) use turnstile_sys::Context;

use crate::end::{End, EndLatch};

/// The most output of a command that is collected, in bytes.
pub(crate) const MAX_OUTPUT: usize = 64 << 20;

/// Why a VM or a process in it did not start, or is out of reach.
///
/// Settings go by the names of the command's flags.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot be used.
    #[error("{setting}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The setting's name, such as `--memory`.
        setting: &'static str,
        /// What is wrong, and the fix where there is one.
        problem: String,
    },
    /// A file that a setting names cannot be used.
    #[error("{setting} {}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The setting's name, such as `--kernel`.
        setting: &'static str,
        /// The file.
        path: PathBuf,
        /// What is wrong, and the fix where there is one.
        problem: String,
    },
    /// The host failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Host {
        /// What was being done.
        action: &'static str,
        /// What the host said.
        cause: io::Error,
    },
    /// The VM has ended.
    #[error("{0}")]
    Ended(End),
    /// The guest cannot execute a program.
    #[error("cannot run {}: {cause}", program.display())]
    #[non_exhaustive]
    Exec {
        /// The program.
        program: OsString,
        /// What the guest's kernel said. Its kind is `NotFound` if there is no such program.
        cause: io::Error,
    },
    /// The guest cannot provide what a command asks for, such as its user or its directory, or
    /// cannot take or let go of a device.
    #[error("{reason}")]
    #[non_exhaustive]
    Refused {
        /// The reason, in the guest's words.
        reason: String,
    },
    /// A command printed more than [`Output::LIMIT`](crate::Output::LIMIT).
    #[error("the command printed over {} MiB; `Vm::spawn` takes any amount", MAX_OUTPUT >> 20)]
    #[non_exhaustive]
    TooMuchOutput,
    /// The guest does not keep to the agent's protocol.
    #[error("the guest's agent failed: {problem}")]
    #[non_exhaustive]
    Agent {
        /// What the guest did.
        problem: String,
    },
}

impl Error {
    /// Whether the fault lies in what was asked for, and not in the host.
    pub fn is_configuration(&self) -> bool {
        matches!(
            self,
            Self::Setting { .. } | Self::File { .. } | Self::Exec { .. } | Self::Refused { .. }
        )
    }

    pub(crate) fn setting(setting: &'static str, problem: impl Display) -> Self {
        Self::Setting { setting, problem: problem.to_string() }
    }

    pub(crate) fn agent(problem: impl Display) -> Self {
        Self::Agent { problem: problem.to_string() }
    }

    pub(crate) fn file(setting: &'static str, path: &Path, problem: impl Display) -> Self {
        Self::File { setting, path: path.to_owned(), problem: problem.to_string() }
    }
}

impl From<ActionError> for Error {
    fn from(error: ActionError) -> Self {
        Self::Host { action: error.action, cause: error.cause }
    }
}

impl EndLatch {
    /// Fails once there is an end.
    pub(crate) fn check(&self) -> Result<(), Error> {
        match self.get() {
            Some(end) => Err(Error::Ended(end.clone())),
            None => Ok(()),
        }
    }
}
