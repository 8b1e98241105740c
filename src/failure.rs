//! Exit statuses, and the errors that lead to them.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};
use turnstile_sys::ActionError;

pub const GUEST_CRASHED: u8 = 1;
/// The status of `logs`, `stop` and `snapshot` for an unknown ID, as in Docker.
pub const NO_SUCH_VM: u8 = 1;
/// The status of `cp` and `image` after any failure, as in Docker.
pub const FAILED: u8 = 1;
pub const BAD_CONFIGURATION: u8 = 2;
pub const HOST_FAILED: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// Why the command gives up.
#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub status: u8,
    pub message: String,
}

impl Failure {
    pub fn configuration(message: impl Display) -> Self {
        Self { status: BAD_CONFIGURATION, message: message.to_string() }
    }

    pub fn host(action: &str, cause: impl Display) -> Self {
        Self { status: HOST_FAILED, message: format!("cannot {action}: {cause}") }
    }

    /// Why a command has not run in the guest, with a shell's status where there is one.
    pub fn of_command(error: turnstile::Error) -> Self {
        let status = match &error {
            turnstile::Error::Exec { cause, .. } if cause.kind() == io::ErrorKind::NotFound => {
                NOT_FOUND
            }
            turnstile::Error::Exec { .. } => CANNOT_RUN,
            _ => HOST_FAILED,
        };
        Self { status, message: error.to_string() }
    }
}

impl<A: Display> From<ActionError<A>> for Failure {
    fn from(error: ActionError<A>) -> Self {
        Self { status: HOST_FAILED, message: error.to_string() }
    }
}

impl From<turnstile::Error> for Failure {
    fn from(error: turnstile::Error) -> Self {
        let status = if error.is_configuration() { BAD_CONFIGURATION } else { HOST_FAILED };
        let message = match &error {
            turnstile::Error::Host { cause, .. } if cause.raw_os_error() == Some(libc::EFBIG) => {
                format!("{error}; memory that is shared counts against `ulimit -f`")
            }
            _ => error.to_string(),
        };
        Self { status, message }
    }
}
