//! The parameters of a call (section 2).

use std::env;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::error::{Code, Error};

/// One interface of one container. A runtime never makes two calls at once for the same container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Attachment {
    pub(super) container: String,
    pub(super) interface: String,
}

impl Attachment {
    pub(super) fn from_environment() -> Result<Self, Error> {
        let interface = variable("CNI_IFNAME")?;
        // These are the rules of `dev_valid_name`. The kernel would also put a number in place of
        // `%d`.
        if interface.len() >= libc::IFNAMSIZ
            || matches!(interface.as_str(), "." | "..")
            || interface.contains(|c: char| c.is_whitespace() || "/:%".contains(c))
        {
            let message = format!("CNI_IFNAME is {interface:?}, which no interface can be called");
            return Err(Code::Environment.because(message));
        }
        Ok(Self { container: variable("CNI_CONTAINERID")?, interface })
    }
}

pub(super) fn namespace() -> Result<PathBuf, Error> {
    variable("CNI_NETNS").map(PathBuf::from)
}

pub(super) fn variable(name: &str) -> Result<String, Error> {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| Code::Environment.because(format!("{name} is not set")))
}
