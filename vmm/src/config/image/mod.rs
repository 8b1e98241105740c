//! What disks and pmem share: the images that the user names, and the files that take ephemeral writes.

mod identity;
mod in_place;
pub(crate) mod scratch;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

pub use identity::Identity;
pub(super) use in_place::InPlaceSaver;
use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::block::{Format, Image, OpenError, OpenOptions};

/// The files that a disk or pmem has open, apart from a snapshot's.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct OpenImage {
    /// The image and the overlays on it, all locked. A snapshot may have taken their place.
    pub layers: Vec<(File, Format)>,
    /// The unnamed file that takes an ephemeral disk's writes.
    pub scratch: Option<File>,
    /// The identity of the image, if that is the only one of `layers` and never changes.
    pub identity: Option<Identity>,
    /// The image's first bytes, if a guest that has yet to boot is to mount it.
    pub(crate) head: Vec<u8>,
}

/// The block devices that stand in for an [`OpenImage`] on the emulated host.
///
/// A stand-in is never part of a stored configuration, so a snapshot that is made there names the same
/// images as any other.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandIn {
    /// The device that shows all of [`OpenImage::layers`] as one raw image.
    pub image: Option<PathBuf>,
    /// Whether QEMU serves `image` from qcow2.
    pub is_translated: bool,
    pub scratch: Option<PathBuf>,
    pub identity: Option<Identity>,
}

impl StandIn {
    pub(super) fn open_image(&self, options: OpenOptions) -> Result<Image, OpenError> {
        open_device(self.image.as_deref(), options)
    }

    pub(super) fn open_scratch(&self) -> Result<Image, OpenError> {
        open_device(self.scratch.as_deref(), OpenOptions { direct: true, ..OpenOptions::default() })
    }
}

/// The image's format has been checked on the real host.
fn open_device(path: Option<&Path>, options: OpenOptions) -> Result<Image, OpenError> {
    let path = path.ok_or_else(|| io::Error::other("the emulated host was not given it"))?;
    Image::open(path, OpenOptions { known_raw: true, ..options })
}

/// How a snapshot has the image of a disk or of pmem.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SavedImage {
    /// The image is at the path in the configuration, and must still have this identity.
    Named(Identity),
    /// The snapshot has a raw copy under this name.
    Copied(String),
}
