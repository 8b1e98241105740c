//! The configuration of one persistent memory device.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::block::{Format, Image, OpenOptions, copy_image};
use turnstile_devices::virtio::pmem;
use turnstile_init::FileSystem;
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{BuiltDevice, Descriptor, DeviceConfig, HostResource, OpenContext, OpenDevice};
use super::image::{Identity, InPlaceSaver, OpenImage, SavedImage, StandIn, scratch};
use super::saved::{SaveContext, SavedDevice, Saver};
use crate::error::{Context, Error};
use crate::memory::WindowRequest;

/// A virtio-pmem device: a raw image that the guest maps, so that its pages are the host's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Pmem {
    path: PathBuf,
    open: OpenOptions,
    #[serde(default)]
    in_place: bool,
    #[serde(skip)]
    stand_in: Option<StandIn>,
}

impl Pmem {
    /// A writable device. The image's size must be a multiple of 2 MiB.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), open: OpenOptions::default(), in_place: false, stand_in: None }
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

    /// Treats the image as Firecracker does: it is raw, and a snapshot only names it.
    #[doc(hidden)]
    pub fn in_place(self) -> Self {
        Self { in_place: true, ..self }.known_raw(true)
    }

    /// Returns the image, and its identity unless it is written to.
    fn open_image(
        &self,
        context: &mut OpenContext<'_>,
    ) -> Result<(Image, Option<Identity>), Error> {
        let setting = context.setting;
        let refuse = |problem: &dyn Display| Error::file(setting, &self.path, problem);
        let read_only = self.open.read_only || context.is_ephemeral_root();
        let options = OpenOptions { read_only, direct: false, ..self.open };
        if let Some(stand_in) = &self.stand_in {
            let image = stand_in.open_image(options).map_err(|error| refuse(&error))?;
            return Ok((image, stand_in.identity));
        }
        let image = match context.file.take() {
            Some(file) => Image::lock_and_measure(file, &self.path, options),
            None => Image::open(&self.path, options),
        };
        let image = image.map_err(|error| refuse(&error))?;
        if !read_only {
            return Ok((image, None));
        }
        let identity = Identity::of(&image).map_err(|error| refuse(&error))?;
        Ok((image, Some(identity)))
    }

    /// Each clone of a writable device gets a copy of its own, in an unnamed file.
    fn restore_image(
        &self,
        saved: SavedDevice<'_>,
        context: &mut OpenContext<'_>,
    ) -> Result<(Image, Option<Identity>), Error> {
        let setting = context.setting;
        let refuse = |problem: &dyn Display| Error::file(setting, &self.path, problem);
        let name = match saved.state()? {
            SavedImage::Named(identity) => {
                let image = identity.reopen(&self.path, false).map_err(|it| refuse(&it))?;
                return Ok((image, Some(identity)));
            }
            SavedImage::Copied(name) => name,
        };
        let options = OpenOptions { read_only: true, ..OpenOptions::default() };
        let original = Image::measure(saved.open(&name)?, options)
            .map_err(|error| saved.error(format!("`{name}`: {error}")))?;
        context.warnings.push(scratch::writes_are_not_kept(setting, &self.path));
        let copy = scratch::create(original.size(), &self.path, context.warnings)
            .map_err(|error| refuse(&error))?;
        copy_image(&original, &copy).context("copy pmem out of the snapshot")?;
        Ok((scratch::as_image(copy, false).map_err(|error| refuse(&error))?, None))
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
        Some(HostResource::Image { path: &mut self.path, stand_in: &mut self.stand_in })
    }

    fn open(&self, mut context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        // A stand-in shows the image that the process outside has restored.
        let (image, identity) = match (context.saved, &self.stand_in) {
            (Some(saved), None) if !self.in_place => self.restore_image(saved, &mut context)?,
            _ => self.open_image(&mut context)?,
        };
        // Such devices come and go, so the place of a window does not follow from their list.
        let in_place = self.in_place;
        let start = match context.saved {
            Some(saved) if in_place => Some(saved.state()?),
            _ => None,
        };
        let read_only = image.is_read_only();
        // What the guest wrote to the padding would be lost.
        if !read_only && !image.size().is_multiple_of(pmem::Pmem::ALIGNMENT) {
            let problem =
                "its size is not a multiple of 2 MiB; grow it with `truncate -s %2M`, or add `,ro`";
            return Err(Error::file(context.setting, &self.path, problem));
        }
        let file = image.file().try_clone().context("open an image")?;
        let mut files =
            OpenImage { layers: vec![(file, Format::Raw)], identity, ..OpenImage::default() };
        if context.is_root {
            let len = usize::try_from(image.size()).unwrap_or(usize::MAX);
            files.head = vec![0; len.min(FileSystem::HEAD_LEN)];
            image.read_bytes(0, &mut files.head).context("read the root")?;
        }
        Ok(OpenDevice {
            descriptor: Some(Descriptor::Image(files)),
            window: Some(WindowRequest::Pmem { len: image.size(), read_only, start }),
            root_parameters: context.root_parameters(&["root=/dev/pmem0"], read_only),
            ..OpenDevice::new(move |vm| {
                let window = vm.window.ok_or(io::ErrorKind::AddrNotAvailable)?;
                let prefault = vm.spare_vcpu.prefault_for_pmem();
                let device = pmem::Pmem::new(vm.id, image, &window, prefault, vm.threads.clone())?;
                let mut saver: Arc<dyn Saver> = Arc::new(PmemSaver { identity });
                if in_place {
                    let image_of: fn(&pmem::Pmem) -> &Image = |device| device.model().image();
                    let state = window.guest_range().start.into();
                    saver = Arc::new(InPlaceSaver { image_of, state });
                }
                Ok(BuiltDevice { saver: Some(saver), ..BuiltDevice::new(device) })
            })
        })
    }
}

/// Names an image that has an identity, and copies any other.
struct PmemSaver {
    identity: Option<Identity>,
}

impl Saver for PmemSaver {
    fn needs_file(&self) -> bool {
        self.identity.is_none()
    }

    fn save(&self, context: &mut SaveContext<'_>) -> io::Result<serde_json::Value> {
        if let Some(identity) = self.identity {
            return Ok(serde_json::to_value(SavedImage::Named(identity))?);
        }
        let file = context.file.ok_or(io::ErrorKind::NotFound)?;
        context
            .device
            .update(|device: &mut pmem::Pmem| copy_image(device.model().image(), file))??;
        Ok(serde_json::to_value(SavedImage::Copied(context.id.into()))?)
    }
}
