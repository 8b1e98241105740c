//! Tells whether an image that a snapshot only names is still the one that it was made with.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::block::{Image, OpenError, OpenOptions};

/// The start of an image holds a file system's superblock, with its UUID and the time of its last mount.
const HEAD_BYTES: u64 = 4096;

/// What can be known of an image without reading it all. A copy made by `cp -p` has the same.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    size: u64,
    /// The seconds and nanoseconds of the modification time, which a block device does not have.
    modified: Option<(i64, i64)>,
    head_crc32: u32,
}

impl Identity {
    pub(crate) fn of(image: &Image) -> io::Result<Self> {
        let metadata = image.file().metadata()?;
        let modified =
            if metadata.is_file() { Some((metadata.mtime(), metadata.mtime_nsec())) } else { None };
        let mut head = vec![0; image.size().min(HEAD_BYTES).try_into().map_err(io::Error::other)?];
        image.read_bytes(0, &mut head)?;
        Ok(Self { size: image.size(), modified, head_crc32: crc32fast::hash(&head) })
    }

    /// Opens the image at `path` for reading, if it has this identity.
    pub(crate) fn reopen(&self, path: &Path, direct: bool) -> Result<Image, String> {
        let options = OpenOptions { read_only: true, direct, known_raw: true, may_be_empty: false };
        let image = Image::open(path, options).map_err(|error| match error {
            OpenError::Io(error) => format!("the snapshot needs this image: {error}"),
            other => other.to_string(),
        })?;
        let now = Self::of(&image).map_err(|error| error.to_string())?;
        let difference = if now.size != self.size {
            format!("it had {} bytes, and has {}", self.size, now.size)
        } else if now.head_crc32 != self.head_crc32 {
            "its contents differ".into()
        } else if now.modified != self.modified {
            "its modification time differs, which a copy keeps only with `cp -p`".into()
        } else {
            return Ok(image);
        };
        Err(format!("has changed since the snapshot was made: {difference}"))
    }
}
