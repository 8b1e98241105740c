//! The configuration of one persistent memory device.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::block::{Image, OpenOptions};

use super::device::{DeviceConfig, HostResource};
use crate::Error;

/// A virtio-pmem device: a raw image that the guest maps, so that its pages are the host's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Pmem {
    path: PathBuf,
    open: OpenOptions,
}

impl Pmem {
    /// A writable one. Its size must be a multiple of 2 MiB.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), open: OpenOptions::default() }
    }

    /// The image.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Drops the guest's writes. Such an image may have any size, and many VMs can share its pages.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.open.read_only = read_only;
        self
    }

    /// Takes the image as raw even if it starts like qcow2 or an archive.
    pub fn known_raw(mut self, known_raw: bool) -> Self {
        self.open.known_raw = known_raw;
        self
    }

    /// The same device on an image that is now at `path`.
    // INTERIM
    #[doc(hidden)]
    pub fn moved_to(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    pub(crate) fn open(&self) -> Result<Image, Error> {
        let image = Image::open(&self.path, OpenOptions { direct: false, ..self.open })
            .map_err(|error| Error::file("--pmem", &self.path, error))?;
        // What the guest wrote to the padding would be lost.
        if !image.is_read_only()
            && !image.size().is_multiple_of(turnstile_devices::virtio::pmem::Pmem::ALIGNMENT)
        {
            let problem =
                "its size is not a multiple of 2 MiB; grow it with `truncate -s %2M`, or add `,ro`";
            return Err(Error::file("--pmem", &self.path, problem));
        }
        Ok(image)
    }
}

impl DeviceConfig for Pmem {
    fn id(&self, index: usize) -> String {
        format!("pmem{index}")
    }

    fn setting(&self) -> &'static str {
        "--pmem"
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        Some(HostResource::Image { path: &mut self.path, options: &mut self.open })
    }
}
