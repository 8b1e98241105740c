//! The configuration of one persistent memory device.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::block::{Image, OpenOptions};
use turnstile_devices::virtio::pmem;
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{BuiltDevice, Descriptor, DeviceConfig, HostResource, OpenContext, OpenDevice};
use crate::error::{Context, Error};
use crate::memory::WindowRequest;

/// A virtio-pmem device: a raw image that the guest maps, so that its pages are the host's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Pmem {
    path: PathBuf,
    open: OpenOptions,
}

impl Pmem {
    /// A writable device. The image's size must be a multiple of 2 MiB.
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
}

impl DeviceConfig for Pmem {
    fn id(&self, index: usize) -> String {
        format!("pmem{index}")
    }

    fn setting(&self) -> &'static str {
        "--pmem"
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["nd_pmem", "virtio_pmem"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        &pmem::POLICY
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        Some(HostResource::Image { path: &mut self.path, options: &mut self.open })
    }

    fn open(&self, context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let read_only = self.open.read_only || context.is_ephemeral_root();
        let image = Image::open(&self.path, OpenOptions { read_only, direct: false, ..self.open })
            .map_err(|error| Error::file(context.setting, &self.path, error))?;
        let read_only = image.is_read_only();
        // What the guest wrote to the padding would be lost.
        if !read_only && !image.size().is_multiple_of(pmem::Pmem::ALIGNMENT) {
            let problem =
                "its size is not a multiple of 2 MiB; grow it with `truncate -s %2M`, or add `,ro`";
            return Err(Error::file(context.setting, &self.path, problem));
        }
        let file = image.file().try_clone().context("open an image")?;
        Ok(OpenDevice {
            descriptor: Some(Descriptor::Image(file)),
            window: Some(WindowRequest::Pmem { len: image.size(), read_only }),
            root_parameters: context.root_parameters(&["root=/dev/pmem0"], read_only),
            ..OpenDevice::new(|vm| {
                let window = vm.window.ok_or(io::ErrorKind::AddrNotAvailable)?;
                let prefault = vm.spare_vcpu.prefault_for_pmem();
                pmem::Pmem::new(vm.id, image, &window, prefault, vm.threads.clone())
                    .map(BuiltDevice::new)
            })
        })
    }
}
