//! The errors of this crate.

use std::io;

use turnstile_sys::ActionError;

/// Why a network has not started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A port of the host cannot be had.
    #[error("cannot publish -p {value}: {problem}")]
    Port {
        /// The value of `-p`.
        value: String,
        /// The cause, and what to do about it.
        problem: String,
    },
    /// The program would not know that it is to be the helper.
    #[error(
        "a user network runs this program again as its helper: call `serve_if_child()` first in \
         `main`"
    )]
    NoEntryPoint,
    /// The host refused something that the network needs.
    #[error("the user network {0}")]
    Host(ActionError),
    /// The helper could not start, for this reason.
    #[error("the user network's helper has not started: {0}")]
    Child(io::Error),
}

impl Error {
    /// Whether other options would mend this.
    pub fn is_configuration(&self) -> bool {
        matches!(self, Self::Port { .. })
    }
}

impl From<ActionError> for Error {
    fn from(error: ActionError) -> Self {
        Self::Host(error)
    }
}

/// Why a text is no rule, or no published port.
#[derive(Debug, thiserror::Error)]
#[error("{problem}; the form is {form}")]
pub struct ParseError {
    pub(crate) problem: String,
    pub(crate) form: &'static str,
}
