//! The configuration of one disk.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use turnstile_devices::rate_limit::{Limits, Rate};
use turnstile_devices::virtio::block::{
    self, Block, BlockOptions, Cache as DiskCache, Engine as DiskEngine, Image, OpenOptions,
    SERIAL_LEN,
};
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{
    BuiltDevice, Descriptor, DeviceConfig, HostResource, OpenContext, OpenDevice, check_queues,
};
use crate::arch;
use crate::error::{Context, Error};

/// A virtio-blk disk on a raw image or a block device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Disk {
    path: PathBuf,
    open: OpenOptions,
    queues: Option<u16>,
    cache: DiskCache,
    engine: DiskEngine,
    poll: bool,
    serial: Option<String>,
    limits: Limits,
    write_limits: Limits,
}

impl Disk {
    /// A writable disk that goes through the host's page cache and honours flushes.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            open: OpenOptions::default(),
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

    /// Refuses the guest's writes. Only such images can be shared between VMs.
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
}

impl DeviceConfig for Disk {
    fn id(&self, index: usize) -> String {
        format!("disk{index}")
    }

    fn setting(&self) -> &'static str {
        "--disk"
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["virtio_blk"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        &block::POLICY
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        Some(HostResource::Image { path: &mut self.path, options: &mut self.open })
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
        check_queues(self.queues).map_err(refuse)
    }

    fn open(&self, mut context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let setting = context.setting;
        let mut open = self.open;
        open.read_only |= context.is_ephemeral_root();
        let image = match context.file.take() {
            Some(file) => Image::lock_and_measure(file, &self.path, open),
            None => Image::open(&self.path, open),
        };
        let image = image.map_err(|error| Error::file(setting, &self.path, error))?;
        if context.is_root && !open.known_raw && arch::is_kernel(image.file()) {
            let problem =
                "is a kernel or a program, not a disk image; add `,format=raw` if it is one";
            return Err(Error::file(setting, &self.path, problem));
        }
        if let tail @ 1.. = image.unused_tail() {
            context.warnings.push(format!(
                "{setting} {}: its size is not a multiple of 512, so the guest does not see the \
                 last {tail} bytes",
                self.path.display()
            ));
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
        let file = image.file().try_clone().context("open an image")?;
        Ok(OpenDevice {
            descriptor: Some(Descriptor::Image(file)),
            root_parameters: context.root_parameters(&["root=/dev/vda"], image.is_read_only()),
            ..OpenDevice::new(|vm| {
                Ok(BuiltDevice::new(Block::new(image, options, vm.threads.clone())))
            })
        })
    }
}
