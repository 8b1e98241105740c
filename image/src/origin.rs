//! What the store needs of a place that has an image.

use std::path::Path;

use oci_spec::image::Digest;

use crate::blob::Blob;
use crate::error::Result;

/// One image in a registry, an archive or a layout, whose layers have not been touched yet.
pub(crate) trait Origin {
    /// The configuration, checked against its digest.
    fn config(&self) -> &[u8];

    /// The digest of the manifest or index by which the image was found.
    fn digest(&self) -> Option<String>;

    fn layer_count(&self) -> usize;

    /// Opens the layers, lowest first. Downloads go to `staging`, which may hold parts of them.
    fn layers(&self, staging: &Path) -> Result<Vec<Layer>>;
}

/// A layer as it is stored, compressed or not.
#[derive(Clone)]
pub(crate) struct Layer {
    pub blob: Blob,
    /// The blob's digest, if it has one that has not been checked yet.
    pub unchecked_digest: Option<Digest>,
}
