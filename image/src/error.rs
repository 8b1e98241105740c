//! The crate's one error type.

use std::fmt::Display;
use std::io;
use std::path::Path;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image could not be found, pulled or removed. The message is complete, and is one line.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: Kind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Configuration,
    NotFound,
    /// The store could not be read or written, so another mirror would not help.
    Store,
    /// A registry, an archive or a layout failed, or gave something that is no image.
    Origin,
}

impl Error {
    /// Whether the cause is a bad name, a bad choice of image or a bad setting.
    pub fn is_configuration(&self) -> bool {
        self.kind == Kind::Configuration
    }

    /// Whether the store has no image of the name or ID that was asked for.
    pub fn is_not_found(&self) -> bool {
        self.kind == Kind::NotFound
    }

    pub(crate) fn is_store(&self) -> bool {
        self.kind == Kind::Store
    }

    pub(crate) fn configuration(message: impl Display) -> Self {
        Self::new(Kind::Configuration, message)
    }

    pub(crate) fn not_found(name: impl Display) -> Self {
        Self::new(Kind::NotFound, format_args!("no such image: {name}"))
    }

    pub(crate) fn store(message: impl Display) -> Self {
        Self::new(Kind::Store, message)
    }

    pub(crate) fn origin(message: impl Display) -> Self {
        Self::new(Kind::Origin, message)
    }

    /// Puts what was being worked on before the message.
    pub(crate) fn context(self, what: impl Display) -> Self {
        Self::new(self.kind, format_args!("{what}: {}", self.message))
    }

    fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: printable(&message.to_string()) }
    }
}

/// Escapes control characters, since messages quote registries and layers to a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Names the store's file in the error of an operation on it.
pub(crate) trait InStore<T> {
    fn in_store(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> InStore<T> for io::Result<T> {
    fn in_store(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    "; free some space, or remove images"
                }
                _ => "",
            };
            Error::store(format_args!("cannot {verb} {}: {error}{fix}", path.display()))
        })
    }
}
