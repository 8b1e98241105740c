//! Errors that several modules make or forgive.

use std::fmt::Display;
use std::io;

/// Takes these error numbers for success: they say that the work was done already.
pub(crate) fn tolerate(numbers: &[i32], result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error().is_some_and(|raw| numbers.contains(&raw)) => Ok(()),
        result => result,
    }
}

/// The pod has something that the guest cannot be given. Leaving it out would misdirect traffic.
pub(crate) fn unsupported(what: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, format!("{what} cannot be carried into a guest"))
}

/// The pod has packet policy that the guest's traffic would escape.
pub(crate) fn bypassed(what: impl Display) -> io::Error {
    let message = format!("the namespace has {what}, which cannot be applied to a guest's traffic");
    io::Error::new(io::ErrorKind::Unsupported, message)
}
