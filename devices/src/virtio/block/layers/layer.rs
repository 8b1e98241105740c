//! One image of a disk's stack, in any of its formats.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::place::{Place, Run, at_most};
use super::qcow2::Qcow2;
use super::sparse::Sparse;
use crate::virtio::block::geometry::SECTOR_SIZE;
use crate::virtio::block::image::Image;
use crate::virtio::block::options::Cache;

/// The format of an image. It is never guessed, since a guest can write any header to a raw image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// The file holds the disk's bytes and nothing else.
    #[default]
    Raw,
    /// QEMU's format, in version 2 or 3.
    Qcow2,
}

impl Format {
    /// The name that `qemu-img` has for the format.
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
        }
    }
}

/// An image, and the way in which it holds a disk's bytes.
pub struct Layer {
    pub(super) image: Arc<Image>,
    pub(super) kind: Kind,
    capacity: u64,
}

pub(super) enum Kind {
    Raw,
    /// A raw device behind which another program keeps tables, and writes them only at a flush.
    Translated,
    Sparse(Sparse),
    Qcow2(Box<Qcow2>),
}

impl Layer {
    /// A raw image.
    pub fn raw(image: Image) -> Self {
        Self { capacity: image.geometry().capacity, image: Arc::new(image), kind: Kind::Raw }
    }

    /// A device that QEMU serves from qcow2. It is flushed whenever the disk stops.
    pub fn translated(image: Image) -> Self {
        Self { kind: Kind::Translated, ..Self::raw(image) }
    }

    /// A qcow2 image. No file that its header names is opened.
    pub fn qcow2(image: Image, cache: Cache) -> io::Result<Self> {
        let image = Arc::new(image.growing());
        let qcow2 = Qcow2::open(Arc::clone(&image), cache)?;
        let capacity = qcow2.size() - qcow2.size() % SECTOR_SIZE;
        if capacity == 0 {
            return Err(io::Error::other("holds a disk of less than one sector"));
        }
        Ok(Self { image, kind: Kind::Qcow2(Box::new(qcow2)), capacity })
    }

    /// An empty layer that keeps its writes in `scratch`, and forgets them when it is dropped.
    pub fn ephemeral(scratch: Image, capacity: u64) -> Self {
        let image = Arc::new(scratch);
        Self { kind: Kind::Sparse(Sparse::new(Arc::clone(&image), capacity)), image, capacity }
    }

    /// A layer that `Stack::save_layers` has written.
    pub fn saved(image: Image, capacity: u64) -> io::Result<Self> {
        let image = Arc::new(image);
        let kind = Kind::Sparse(Sparse::load(Arc::clone(&image), capacity)?);
        Ok(Self { image, kind, capacity })
    }

    /// The image.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The size of the disk that the layer holds, in bytes.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The format that other programs must read the image in. For the layers that only Turnstile
    /// reads, that is raw.
    pub fn format(&self) -> Format {
        if matches!(self.kind, Kind::Qcow2(_)) { Format::Qcow2 } else { Format::Raw }
    }

    /// Answers from memory, or not at all. An overlay may be larger than its base.
    #[inline]
    pub(super) fn lookup(&self, offset: u64, len: usize) -> Option<Run> {
        if offset >= self.capacity {
            return Some(Run { place: Place::Zeroes, len });
        }
        let len = at_most(self.capacity - offset, len);
        match &self.kind {
            Kind::Raw | Kind::Translated => Some(Run { place: Place::Data(offset), len }),
            Kind::Sparse(sparse) => Some(sparse.lookup(offset, len)),
            Kind::Qcow2(qcow2) => qcow2.lookup(offset, len),
        }
    }
}
