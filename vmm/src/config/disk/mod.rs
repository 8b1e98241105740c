//! The configuration of one disk.

mod layers;
mod saver;
mod vhost_user;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use turnstile_devices::rate_limit::{Limits, Rate};
use turnstile_devices::virtio::block::{
    self, Block, BlockOptions, Cache as DiskCache, Engine as DiskEngine, Format as DiskFormat,
    Image, OpenOptions, SERIAL_LEN,
};
use turnstile_devices::virtio::vhost_user_block;
use turnstile_init::setup::{ModulesDisk, Mount, MountSource, Setup};
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{
    BuiltDevice, Descriptor, DeviceConfig, HostResource, OpenContext, OpenDevice, add_mount,
    check_queues,
};
use super::image::{InPlaceSaver, StandIn};
use super::saved::Saver;
use crate::error::Error;
use layers::Layers;

/// A virtio-blk disk on an image or a block device, with or without copy-on-write layers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Disk {
    path: PathBuf,
    open: OpenOptions,
    #[serde(default)]
    format: DiskFormat,
    #[serde(default)]
    overlays: Vec<PathBuf>,
    #[serde(default)]
    ephemeral: bool,
    #[serde(default)]
    in_place: bool,
    /// Whether `path` is the socket of a vhost-user server.
    #[serde(default)]
    is_vhost_user: bool,
    #[serde(default)]
    pub(crate) purpose: Purpose,
    #[serde(skip)]
    stand_in: Option<StandIn>,
    queues: Option<u16>,
    cache: DiskCache,
    engine: DiskEngine,
    poll: bool,
    serial: Option<String>,
    limits: Limits,
    write_limits: Limits,
}

/// What Turnstile's PID 1 does with a disk that is not the root.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    /// PID 1 leaves the disk alone.
    #[default]
    None,
    /// The disk is mounted at this path.
    Mount(String),
    /// The disk takes the changes to a container image.
    Layer,
    /// The disk holds the modules of the kernel with this release.
    Modules(String),
}

impl Disk {
    /// A writable disk that goes through the host's page cache and honours flushes.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            open: OpenOptions::default(),
            format: DiskFormat::Raw,
            overlays: Vec::new(),
            ephemeral: false,
            in_place: false,
            is_vhost_user: false,
            purpose: Purpose::None,
            stand_in: None,
            queues: None,
            cache: DiskCache::default(),
            engine: DiskEngine::default(),
            poll: true,
            serial: None,
            limits: Limits::default(),
            write_limits: Limits::default(),
        }
    }

    /// The image.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The overlays on the image, from the lowest up.
    pub fn overlays(&self) -> &[PathBuf] {
        &self.overlays
    }

    /// The image's format, which is never guessed. Without this call an image is raw, and is refused
    /// if it starts like another format.
    pub fn format(self, format: DiskFormat) -> Self {
        Self { format, ..self }.known_raw(format == DiskFormat::Raw)
    }

    /// Leaves the image as it is, and keeps the guest's writes in the qcow2 file at `path`. A missing
    /// file is created, and one that was made for another image is refused. A further call puts
    /// another overlay on this one, and only the last is written.
    pub fn overlay(mut self, path: impl Into<PathBuf>) -> Self {
        self.overlays.push(path.into());
        self
    }

    /// Leaves the image and its overlays as they are, and keeps the guest's writes in an unnamed file
    /// on the host's disk until the VM ends. Any number of VMs can then share the image.
    pub fn ephemeral(self, ephemeral: bool) -> Self {
        Self { ephemeral, ..self }
    }

    /// Has Turnstile's PID 1 mount the disk's ext4, erofs or squashfs at this absolute path.
    pub fn at(self, path: impl Into<String>) -> Self {
        Self { purpose: Purpose::Mount(path.into()), ..self }
    }

    /// Refuses the guest's writes. Other VMs may then read the image too.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.open.read_only = read_only;
        self
    }

    /// Bypasses the host's page cache, with `O_DIRECT`.
    pub fn direct(mut self, direct: bool) -> Self {
        self.open.direct = direct;
        self
    }

    /// Takes the image as raw even if it starts like qcow2, an archive or a kernel.
    pub fn known_raw(mut self, known_raw: bool) -> Self {
        self.open.known_raw = known_raw;
        self
    }

    /// Treats the image as Firecracker does: it is raw and may be empty, and a snapshot only names it.
    #[doc(hidden)]
    pub fn in_place(mut self) -> Self {
        self.in_place = true;
        self.open.may_be_empty = true;
        self.known_raw(true)
    }

    /// The number of queues, from 1 to 64. The default is one for each vCPU, up to 8.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues: Some(queues), ..self }
    }

    /// What the guest's flush does.
    pub fn cache(self, cache: DiskCache) -> Self {
        Self { cache, ..self }
    }

    /// How requests are served.
    pub fn engine(self, engine: DiskEngine) -> Self {
        Self { engine, ..self }
    }

    /// Whether a queue's thread spins for a moment before it sleeps, as it does by default while
    /// that pays.
    pub fn poll(self, poll: bool) -> Self {
        Self { poll, ..self }
    }

    /// The serial number, of up to 20 bytes. The default is the disk's ID, such as `disk0`.
    pub fn serial(self, serial: impl Into<String>) -> Self {
        Self { serial: Some(serial.into()), ..self }
    }

    /// Limits the bytes read and written.
    pub fn bandwidth_limit(mut self, bytes: Rate) -> Self {
        self.limits.bytes = Some(bytes);
        self
    }

    /// Limits the number of requests.
    pub fn request_limit(mut self, requests: Rate) -> Self {
        self.limits.operations = Some(requests);
        self
    }

    /// Limits the bytes written. Reads overtake the writes that wait.
    pub fn write_bandwidth_limit(mut self, bytes: Rate) -> Self {
        self.write_limits.bytes = Some(bytes);
        self
    }

    /// Limits the number of requests that change the disk.
    pub fn write_request_limit(mut self, requests: Rate) -> Self {
        self.write_limits.operations = Some(requests);
        self
    }

    fn error(&self, setting: &'static str, problem: impl Display) -> Error {
        Error::file(setting, &self.path, problem)
    }
}

impl DeviceConfig for Disk {
    fn id(&self, index: usize) -> String {
        format!("disk{index}")
    }

    fn setting(&self) -> &'static str {
        if self.purpose == Purpose::Layer { "--image" } else { "--disk" }
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["virtio_blk"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        if self.is_vhost_user { &vhost_user_block::POLICY } else { &block::POLICY }
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        if self.is_vhost_user {
            return Some(HostResource::Socket(&mut self.path));
        }
        Some(HostResource::Image { path: &mut self.path, stand_in: &mut self.stand_in })
    }

    fn check(&self, setting: &'static str, _taken: &mut BTreeSet<String>) -> Result<(), Error> {
        let refuse = |problem: String| Error::file(setting, &self.path, problem);
        let serial_len = self.serial.as_ref().map_or(0, String::len);
        if serial_len > SERIAL_LEN {
            return Err(refuse(format!(
                "serial= has {serial_len} bytes, and the limit is {SERIAL_LEN}"
            )));
        }
        if self.open.direct && self.engine == DiskEngine::Mmap {
            return Err(refuse("engine=mmap reads the page cache, which direct bypasses".into()));
        }
        if self.open.read_only && self.ephemeral {
            return Err(refuse("ro refuses the writes that ephemeral would take; drop one".into()));
        }
        check_queues(self.queues).map_err(refuse)
    }

    fn tell_pid_1(&self, index: usize, setup: &mut Setup) -> Result<(), Error> {
        match &self.purpose {
            Purpose::None => {}
            Purpose::Mount(target) => {
                let source = MountSource::Disk(index);
                let mount = Mount { source, target: target.into(), read_only: self.open.read_only };
                add_mount(setup, mount).map_err(|problem| self.error(self.setting(), problem))?;
            }
            Purpose::Layer => setup.layer_disk = Some(index),
            Purpose::Modules(release) => {
                setup.modules = Some(ModulesDisk { index, release: release.clone() });
            }
        }
        Ok(())
    }

    fn open(&self, mut context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        if context.is_root && self.purpose != Purpose::None {
            return Err(self.error(context.setting, "the root is at /; leave out at="));
        }
        if self.is_vhost_user {
            return self.connect(context);
        }
        let Layers { stack, files, saver } = match context.saved {
            Some(saved) if !self.in_place => self.restore_layers(saved, &mut context)?,
            _ => self.open_layers(&mut context)?,
        };
        let mut saver: Arc<dyn Saver> = Arc::new(saver);
        if self.in_place {
            let image_of: fn(&Block) -> &Image = |block| block.stack().top().image();
            saver = Arc::new(InPlaceSaver { image_of, state: serde_json::Value::Null });
        }
        let options = BlockOptions {
            name: context.id.into(),
            serial: self.serial.as_deref().unwrap_or(context.id).into(),
            queues: self.queues.unwrap_or(context.default_queues()),
            cache: self.cache,
            engine: self.engine,
            poll: self.poll,
            limits: self.limits,
            write_limits: self.write_limits,
        };
        Ok(OpenDevice {
            descriptor: Some(Descriptor::Image(files)),
            root_parameters: context.root_parameters(&["root=/dev/vda"], stack.shape().read_only),
            ..OpenDevice::new(|vm| {
                let block = Block::new(stack, options, vm.threads.clone());
                Ok(BuiltDevice { saver: Some(saver), ..BuiltDevice::new(block) })
            })
        })
    }
}
