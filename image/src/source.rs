//! What a user may name as an image.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::digest::is_hex;
use crate::error::{Error, Result};
use crate::reference::Reference;

const MIN_ID_DIGITS: usize = 12;
const ID_DIGITS: usize = 64;

/// A registry reference, an archive, an OCI layout, or the ID of a stored image.
///
/// It displays as the name under which the store lists the image.
#[derive(Clone, Debug)]
pub struct Source {
    pub(crate) location: Location,
    /// The digits with which a stored image's ID starts, if the text could mean one.
    pub(crate) id_prefix: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Location {
    Registry(Reference),
    /// An archive or a layout by its canonical path, and which of its images is meant.
    Path {
        path: PathBuf,
        name: Option<String>,
    },
    /// Text that can only be an image's ID.
    Id(String),
}

impl Source {
    /// Reads `REFERENCE`, `PATH`, `PATH:NAME` or an ID.
    ///
    /// A value is a path if it starts with `/`, `./` or `../`, or names a regular file or a
    /// directory with an `oci-layout` file. A relative path is resolved now.
    pub fn parse(value: &OsStr) -> Result<Self, Error> {
        if let Some(location) = parse_path(value.as_bytes())? {
            return Ok(Self { location, id_prefix: None });
        }
        let text = value.to_string_lossy();
        let digits = text.strip_prefix("sha256:").unwrap_or(&text);
        let mut id_prefix = None;
        if (MIN_ID_DIGITS..=ID_DIGITS).contains(&digits.len()) && is_hex(digits) {
            id_prefix = Some(digits.to_owned());
            if digits.len() == ID_DIGITS || digits != text {
                return Ok(Self { location: Location::Id(text.to_string()), id_prefix });
            }
        }
        let reference = Reference::parse(&text).map_err(|reason| {
            Error::configuration(format_args!("{text:?} is no image reference or file: {reason}"))
        })?;
        Ok(Self { location: Location::Registry(reference), id_prefix })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Location::Registry(reference) => reference.fmt(formatter),
            Location::Path { path, name: None } => path.display().fmt(formatter),
            Location::Path { path, name: Some(name) } => {
                write!(formatter, "{}:{name}", path.display())
            }
            Location::Id(id) => id.fmt(formatter),
        }
    }
}

fn parse_path(value: &[u8]) -> Result<Option<Location>> {
    let whole = Path::new(OsStr::from_bytes(value));
    let unreadable = |error| {
        Error::configuration(format_args!("cannot open the image {}: {error}", whole.display()))
    };
    // Both the path and the name may hold colons.
    let colons = (0..value.len()).filter(|&index| value[index] == b':');
    for end in [value.len()].into_iter().chain(colons) {
        let path = Path::new(OsStr::from_bytes(&value[..end]));
        if path.is_file() || (end > 0 && path.join("oci-layout").is_file()) {
            let name = value.get(end + 1..).map(|name| String::from_utf8_lossy(name).into_owned());
            let path = path.canonicalize().map_err(unreadable)?;
            return Ok(Some(Location::Path { path, name }));
        }
    }
    if !["/", ".", ".."].iter().any(|start| whole.starts_with(start)) {
        return Ok(None);
    }
    let problem = match whole.metadata().map_err(unreadable)?.is_dir() {
        true => "is a directory, but no OCI layout: it has no file oci-layout",
        false => "is not a regular file; save the archive to one first",
    };
    Err(Error::configuration(format_args!("the image {} {problem}", whole.display())))
}
