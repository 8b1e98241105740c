//! Failures, as a runtime expects them (section 5, "Error").

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};
use turnstile_sys::ActionError;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Error {
    pub(super) code: u32,
    pub(super) msg: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<String>,
}

/// The codes below 100 are the specification's.
#[derive(Clone, Copy)]
pub(super) enum Code {
    IncompatibleVersion = 1,
    UnsupportedField = 2,
    UnknownContainer = 3,
    Environment = 4,
    Io = 5,
    Decoding = 6,
    InvalidConfig = 7,
    Taken = 100,
    Changed = 101,
}

impl Code {
    pub(super) fn because(self, message: impl Into<String>) -> Error {
        Error { code: self as u32, msg: message.into(), details: None }
    }
}

impl<A: Display> From<ActionError<A>> for Error {
    fn from(error: ActionError<A>) -> Self {
        Code::Io.because(error.to_string())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Code::Io.because(error.to_string())
    }
}
