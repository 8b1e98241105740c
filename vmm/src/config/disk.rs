//! The configuration of one disk.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use turnstile_devices::rate_limit::Limits;
use turnstile_devices::virtio::block::{BlockOptions, Image, OpenOptions, SERIAL_LEN};

use super::device::{DeviceConfig, HostResource};
use crate::{DiskCache, DiskEngine, Error, Rate};

pub(crate) const MAX_QUEUES: u16 = 64;

/// Unless told otherwise a disk has a queue for each vCPU, up to this many.
pub(crate) const MAX_DEFAULT_QUEUES: u8 = 8;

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

/// A disk whose image is open and locked.
#[derive(Debug)]
pub(crate) struct OpenDisk {
    pub(crate) image: Image,
    pub(crate) options: BlockOptions,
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

    /// The same disk on another image, for the command's emulated host.
    // INTERIM
    #[doc(hidden)]
    pub fn moved_to(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    pub(crate) fn open_options(&self) -> OpenOptions {
        self.open
    }

    pub(crate) fn open(
        &self,
        setting: &'static str,
        index: usize,
        cpus: u8,
        file: Option<File>,
    ) -> Result<OpenDisk, Error> {
        let refuse = |problem: String| Error::file(setting, &self.path, problem);
        let name = format!("disk{index}");
        let serial = self.serial.clone().unwrap_or_else(|| name.clone()).into_bytes();
        if serial.len() > SERIAL_LEN {
            let len = serial.len();
            return Err(refuse(format!("serial= has {len} bytes, and the limit is {SERIAL_LEN}")));
        }
        let queues = self.queues.unwrap_or(cpus.min(MAX_DEFAULT_QUEUES).into());
        if !(1..=MAX_QUEUES).contains(&queues) {
            return Err(refuse(format!("queues={queues} is not from 1 to {MAX_QUEUES}")));
        }
        if self.open.direct && self.engine == DiskEngine::Mmap {
            return Err(refuse("engine=mmap reads the page cache, which direct bypasses".into()));
        }
        let image = match file {
            Some(file) => Image::lock_and_measure(file, &self.path, self.open),
            None => Image::open(&self.path, self.open),
        };
        let image = image.map_err(|error| refuse(error.to_string()))?;
        let Self { cache, engine, poll, limits, write_limits, .. } = *self;
        let options =
            BlockOptions { name, serial, queues, cache, engine, poll, limits, write_limits };
        Ok(OpenDisk { image, options })
    }
}

impl DeviceConfig for Disk {
    fn id(&self, index: usize) -> String {
        format!("disk{index}")
    }

    fn setting(&self) -> &'static str {
        "--disk"
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        Some(HostResource::Image { path: &mut self.path, options: &mut self.open })
    }
}
