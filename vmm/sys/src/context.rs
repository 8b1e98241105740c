//! The kernel answers with a bare number, so errors say what was being done.

use std::fmt::Display;
use std::io;

/// A failed system call, and the action that needed it.
///
/// `?` turns this into an [`io::Error`] of the same kind. A crate with an error type of its own
/// implements `From` for that type.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct ActionError<A = &'static str> {
    /// What was being done, as it would follow "cannot".
    pub action: A,
    /// What the system answered.
    pub cause: io::Error,
}

impl<A: Display> From<ActionError<A>> for io::Error {
    fn from(error: ActionError<A>) -> Self {
        Self::new(error.cause.kind(), error.to_string())
    }
}

/// Adds the action to the error of a system call.
pub trait Context<T> {
    /// The error will read "cannot `action`: ...".
    fn context<A: Display>(self, action: A) -> Result<T, ActionError<A>>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context<A: Display>(self, action: A) -> Result<T, ActionError<A>> {
        self.map_err(|cause| ActionError { action, cause: cause.into() })
    }
}
